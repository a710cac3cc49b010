"""Lets tests that were written for GPUs run on CPU ranks. Stock and patched runs get it alike."""

from __future__ import annotations

import importlib
import os
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import pytest

from .session import STARTS_RANKS

_SPAWNING_HELPER = "run_cpu_gloo_test"
# Tiny random models take the place of those that the tests would download, by the name of the tests' constant.
_DECODER = dict(vocab_size=1024, num_hidden_layers=2, num_attention_heads=2)
_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "GPT2_TINY": ("GPT2LMHeadModel", dict(_DECODER, hidden_size=8)),
    "GPTJ_TINY": ("GPTJForCausalLM", dict(_DECODER, hidden_size=32, rotary_dim=4, n_positions=512)),
    "T5_TINY": ("T5ForConditionalGeneration", dict(d_model=8, d_kv=4, d_ff=16, num_layers=1, decoder_start_token_id=0)),
    "QWEN_MOE": ("Qwen2MoeForCausalLM", dict(_DECODER, hidden_size=8, num_key_value_heads=2, num_experts=4)),
    "MOBILEVIT": ("MobileViTModel", dict(hidden_sizes=[8, 8, 16])),
}


class DeepSpeedOnCpu:
    """A pytest plugin. Upstream's own launcher skips a test that has more ranks than the machine has CPU sockets."""

    def __init__(self, run_on_ranks: Callable[[Callable[[], object], int], None]) -> None:
        self._run_on_ranks = run_on_ranks

    def pytest_collection(self) -> None:
        def launch(test: Any, ranks: int, *_: object) -> None:
            self._run_on_ranks(lambda: test.run(**test._fixture_kwargs), ranks)

        # This check asks for NCCL.
        vars(importlib.import_module("unit.util"))["bf16_required_version_check"] = lambda *args, **kwargs: True
        base = importlib.import_module("unit.common").DistributedExec
        base._launch_procs = base._launch_daemonic_procs = launch  # Some tests override the first, and call the second.

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Some tests spawn ranks through a helper. Those would import everything anew, and lack the plugin."""

        def launch(worker: Callable[..., object], tmpdir: object, *, world_size: int = 4, **_: object) -> None:
            self._run_on_ranks(lambda: worker(int(os.environ["RANK"]), world_size, str(tmpdir)), world_size)

        for item in session.items:
            if isinstance(item, pytest.Function) and _SPAWNING_HELPER in item.function.__code__.co_names:
                vars(item.module)[_SPAWNING_HELPER], item.stash[STARTS_RANKS] = launch, True


class HuggingFaceOnCpu:
    """A pytest plugin. It opens the tests that ask for one GPU, and skips those that start a launcher."""

    def __init__(self, scratch: Path) -> None:
        import accelerate.test_utils.testing as of_accelerate
        import accelerate.utils
        import transformers.testing_utils as of_transformers

        self._scratch = scratch
        for module, names in (
            (of_accelerate, ("require_non_cpu", "require_fp16")),
            (of_transformers, ("require_torch_accelerator", "require_torch_fp16")),
        ):
            vars(module).update(dict.fromkeys(names, lambda test: test), execute_subprocess_async=_skip_launcher)
        for name in ("accelerate.utils", "accelerate.accelerator"):
            vars(importlib.import_module(name))["is_bf16_available"] = lambda *args: True
        vars(accelerate.utils)["is_fp16_available"] = lambda: True
        vars(importlib.import_module("transformers.training_args"))["is_torch_bf16_gpu_available"] = lambda: True
        _allow_no_warmup()

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for module in {item.module for item in session.items if isinstance(item, pytest.Function)}:
            for name in _MODELS.keys() & vars(module).keys():
                vars(module)[name] = self._tiny_model(name)

    def _tiny_model(self, name: str) -> str:
        import torch
        import transformers

        folder = self._scratch / name
        if not folder.exists():
            torch.manual_seed(0)
            model = getattr(transformers, _MODELS[name][0])
            model(model.config_class(**_MODELS[name][1])).save_pretrained(folder)
            if name == "T5_TINY":
                transformers.AutoTokenizer.from_pretrained("google-t5/t5-small").save_pretrained(folder)
        return str(folder)


def _allow_no_warmup() -> None:
    """Most of the tests ask for a warm-up of 0 steps. DeepSpeed took that for 2 until 0.19.3 began to refuse it."""
    from deepspeed import DeepSpeedEngine

    given = DeepSpeedEngine.scheduler_params

    def scheduler_params(engine: Any) -> Any:
        params = given(engine)
        return {**params, "warmup_num_steps": 2} if params and params.get("warmup_num_steps") == 0 else params

    DeepSpeedEngine.scheduler_params = scheduler_params


def _skip_launcher(*args: object, **kwargs: object) -> NoReturn:
    raise unittest.SkipTest("it starts a launcher, whose ranks need GPUs")
