"""Small real architectures, and PEFT's variants of them. Dropout is on, so any use of the random state shows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import peft
import torch
import transformers
from torch import nn

WIDTH, WORDS, TOKENS = 16, 24, 6
_DECODER = dict(
    vocab_size=WORDS,
    hidden_size=WIDTH,
    intermediate_size=24,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=1,
    attention_dropout=0.1,
    use_cache=False,
    initializer_range=0.2,
)


class Layers(nn.Module):
    """Any stack of layers, called like a model of transformers."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": nn.functional.cross_entropy(self.layers(x).float(), labels)}


class Recurrent(nn.LSTM):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self.flatten_parameters()
        return super().forward(x)[0][:, -1]


class Function(nn.Module):
    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x)


class Mapped(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.vmap(super().forward)(x)


class ThroughFloat8(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.quantise = Function(lambda x: x.detach().to(torch.float8_e4m3fn))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + (self.quantise(x).to(x.dtype) - x).detach()


def _mlp(*middle: nn.Module) -> nn.Module:
    return Layers(nn.Linear(WIDTH, 33), nn.Tanh(), *middle, nn.Dropout(0.1), nn.Linear(33, 33), nn.Linear(33, 4))


def _transposed() -> nn.Module:
    model = _mlp()
    model.layers[0].weight.data = model.layers[0].weight.data.T.contiguous().T
    return model


def _convnet() -> nn.Module:
    layers = nn.Conv2d(3, 6, 3, bias=False), nn.BatchNorm2d(6), nn.ReLU(), nn.Conv2d(6, 4, 3), nn.AdaptiveAvgPool2d(1)
    return Layers(*layers, nn.Flatten())


def _moe() -> nn.Module:
    config = transformers.Qwen3MoeConfig(**_DECODER, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8)
    return transformers.Qwen3MoeForCausalLM(config)


def _t5() -> nn.Module:
    sizes = dict(vocab_size=WORDS, d_model=WIDTH, d_kv=8, d_ff=24, num_layers=1, num_heads=2)
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))


def _vit() -> nn.Module:
    sizes = dict(hidden_size=WIDTH, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2)
    config = transformers.ViTConfig(**sizes, image_size=8, patch_size=4, num_labels=4, hidden_dropout_prob=0.1)
    return transformers.ViTForImageClassification(config)


class Architecture(NamedTuple):
    build: Callable[[], nn.Module]
    shape: tuple[int, ...] | None = (WIDTH,)  # the shape of a sample, or None for tokens
    argument: str = "x"


ARCHITECTURES = {
    "llama": Architecture(
        lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**_DECODER)), None, "input_ids"
    ),
    "moe": Architecture(_moe, None, "input_ids"),
    "t5": Architecture(_t5, None, "input_ids"),
    "vit": Architecture(_vit, (3, 8, 8), "pixel_values"),
    "convnet": Architecture(_convnet, (3, 8, 8)),
    "channels_last": Architecture(lambda: _convnet().to(memory_format=torch.channels_last), (3, 8, 8)),
    "lstm": Architecture(lambda: Layers(Recurrent(WIDTH, 9, batch_first=True), nn.Linear(9, 4)), (TOKENS, WIDTH)),
    "mlp": Architecture(_mlp),
    "transposed": Architecture(_transposed),
    "scripted": Architecture(lambda: _mlp(torch.jit.script(nn.Softplus()))),
    "vmap": Architecture(lambda: _mlp(Mapped(nn.Softplus(), nn.Tanh()))),
    "float8": Architecture(lambda: _mlp(ThroughFloat8())),
    "sparse": Architecture(
        lambda: Layers(nn.Embedding(WORDS, 4, sparse=True), nn.Flatten(), nn.Linear(4 * TOKENS, 4)), None
    ),
}

_ATTENTION: dict[str, Any] = {"target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}
_PROMPT: dict[str, Any] = {"num_virtual_tokens": 2, "task_type": "CAUSAL_LM"}
ADAPTERS: dict[str, Callable[[], Any]] = {
    "lora": lambda: peft.LoraConfig(r=2, lora_dropout=0.1, **_ATTENTION),
    "dora": lambda: peft.LoraConfig(r=2, use_dora=True, **_ATTENTION),
    "lora_and_head": lambda: peft.LoraConfig(r=2, modules_to_save=["lm_head"], **_ATTENTION),
    "adalora": lambda: peft.AdaLoraConfig(init_r=3, target_r=2, total_step=100, **_ATTENTION),
    "loha": lambda: peft.LoHaConfig(r=2, **_ATTENTION),
    "lokr": lambda: peft.LoKrConfig(r=2, **_ATTENTION),
    "vera": lambda: peft.VeraConfig(r=4, **_ATTENTION),
    "oft": lambda: peft.OFTConfig(r=0, oft_block_size=4, **_ATTENTION),
    "ia3": lambda: peft.IA3Config(feedforward_modules=[], **_ATTENTION),
    "prompt": lambda: peft.PromptTuningConfig(**_PROMPT),
    "prefix": lambda: peft.PrefixTuningConfig(**_PROMPT),
}


def build(name: str, adapter: str | None) -> nn.Module:
    model = ARCHITECTURES[name].build()
    return (peft.get_peft_model(model, ADAPTERS[adapter]()) if adapter else model).train()


def batch(name: str, seed: int, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    _, shape, argument = ARCHITECTURES[name]
    generator = torch.Generator().manual_seed(seed)
    words = torch.randint(WORDS, (2, TOKENS), generator=generator)
    x = words if shape is None else torch.randn(2, *shape, generator=generator).to(dtype)
    return {argument: x, "labels": words if argument == "input_ids" else words[:, 0] % 4}


def import_lazy_modules() -> None:
    """Call it before the ranks are forked, so that they inherit the imports."""
    for name in ARCHITECTURES:
        build(name, None)
    build("llama", "lora")
