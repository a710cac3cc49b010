"""Under Trainer and TRL, a bad sample is named, a bad device is suspected, and the run keeps its bits."""

import itertools
import math
import os
import re
import types

import pytest
from helpers import ROOT, as_a_fork
from trainer_run import WORDS, config, finish, options, tokenizer

import ds_gradfix
from ds_gradfix.callbacks import bad_steps
from ds_gradfix.verify.harness.cpu import prepare_cpu
from ds_gradfix.verify.harness.ranks import run_ranks, scratch_folder

BAD_FORWARD, BAD_BACKWARD, BROKEN = 14, 15, "PLANTED_DEVICE_FAULT"
LAYER = "model.layers.1.mlp"
# Each step has a fault on rank 1, or none. A bad token is at position 3 of row 1.
STEPS = [None, "forward", "backward", "once forward", "once backward", "always forward", "loss", None]
EXPECTED = {
    "forward": ("repeats", (1,), "position 3.\n  It first appears in the forward of"),
    "backward": ("repeats", (1,), "position 3.\n  It first appears in the backward of"),
    "once forward": ("transient", (), "in the forward of micro-batch 1"),
    "once backward": ("transient", (), "in the backward of micro-batch 1"),
    "always forward": ("repeats", None, "or the device of rank 1"),
    "loss": ("repeats", None, "It first appears in the loss"),
}


@pytest.fixture(scope="module", autouse=True)
def imported_once():
    prepare_cpu()
    from peft import get_peft_model  # noqa: F401
    from transformers import LlamaForCausalLM  # noqa: F401
    from trl import DPOTrainer, SFTTrainer  # noqa: F401


def faulty_llama():
    import torch
    import transformers

    transformers.set_seed(0)
    sizes = dict(hidden_size=8, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, attention_dropout=0.1, **sizes))
    own = model.get_submodule(LAYER).forward

    latest = types.ModuleType("latest")  # This only carries the plant, and must not count as the model's state.

    def note_tokens(module, inputs):
        latest.tokens = inputs[0]

    def forward(hidden):
        output, ids = own(hidden) * (math.nan if os.environ[BROKEN] == "forward" else 1), latest.tokens[..., None]
        if output.requires_grad:
            output.register_hook(lambda gradient: gradient * (math.nan if os.environ[BROKEN] == "backward" else 1))
        output = output + torch.where(ids == BAD_FORWARD, math.inf, 0).to(output)
        return output + (hidden - hidden.detach() + (ids != BAD_BACKWARD)).sqrt()

    # A device's fault is no code of the script's, so the plants pass for a library's.
    model.get_input_embeddings().register_forward_pre_hook(as_a_fork(note_tokens, "transformers"))
    model.get_submodule(LAYER).forward = as_a_fork(forward, "transformers")
    return model


def make_trainer(kind, stage, reentrant, incidents):
    import datasets
    import peft
    import torch
    import transformers
    import trl

    texts = [" ".join(WORDS[2 + n % 5 :][:7]) for n in range(64)]
    base, arguments, data = {
        "trainer": (transformers.Trainer, transformers.TrainingArguments, None),
        "sft": (trl.SFTTrainer, trl.SFTConfig, {"text": texts}),
        "dpo": (trl.DPOTrainer, trl.DPOConfig, {"prompt": ["a b "] * 64, "chosen": texts, "rejected": texts[::-1]}),
    }[kind]

    calls = itertools.count()

    class Planting(base):
        def compute_loss(self, model, inputs, **more):
            is_here = os.environ["RANK"] == "1" and next(calls) % 2 == 0
            fault = STEPS[self.state.global_step] if is_here else None
            inputs["input_ids"][1, 3] = {"forward": BAD_FORWARD, "backward": BAD_BACKWARD}.get(fault, 2)
            if is_here or not str(STEPS[self.state.global_step]).startswith("always"):
                os.environ[BROKEN] = fault.split()[1] if fault and " " in fault else ""
            return super().compute_loss(model, inputs, **more) * (math.nan if fault == "loss" else 1)

    class Collecting(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            incidents.append(ds_gradfix.last_incident(trainer.model_wrapped))

    zero = config(stage, bf16={"enabled": True})
    zero["zero_optimization"].update({"stage3_param_persistence_threshold": 10} if stage == 3 else {})
    settings = options(deepspeed=zero, bf16=True, max_steps=len(STEPS), gradient_accumulation_steps=2)
    settings.update(gradient_checkpointing=reentrant is not None)
    given = {"args": arguments(**settings, gradient_checkpointing_kwargs={"use_reentrant": reentrant})}
    os.environ[BROKEN], model = "", faulty_llama()
    if kind == "trainer":
        rows = (torch.arange(64)[:, None] + torch.arange(8)) % 12 + 2
        given["train_dataset"] = [{"input_ids": ids, "labels": ids} for ids in rows]
    else:
        given.update(train_dataset=datasets.Dataset.from_dict(data), processing_class=tokenizer())
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"]))
    trainer = Planting(model=model, callbacks=[Collecting()], **given)
    return trainer


def train(kind, stage, reentrant, disable):
    from planted_faults import own_weights

    ds_gradfix.apply(disable=disable, capture=scratch_folder() / "bad")
    bad_steps._QUIET_STEPS, incidents = 0, []
    logs = finish(trainer := make_trainer(kind, stage, reentrant, incidents))
    weights = [each.tolist() for each in own_weights(trainer.model)]
    if kind == "trainer" and not disable and stage < 3:
        follow_the_guide(incidents[1])
    return incidents, repr((weights, logs))


def follow_the_guide(incident):
    section = (ROOT / "docs" / "guides.md").read_text().partition("## Find the sample behind a NaN")[2]
    code = "".join(re.findall(r"```python\n(.*?)```", section.partition("\n## ")[0], re.S)[-2:])
    code, names = re.sub(r'"bad/step.*?"', repr(incident.text.split()[-1]), code), {}
    exec(code, {"tokenizer": tokenizer(), "model": faulty_llama(), "print": lambda it: names.update({len(names): it})})
    assert names[0].split()[3] == WORDS[BAD_FORWARD] and names[1].isnan()


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "stage", "reentrant"),
    [
        ("trainer", 2, None),
        ("sft", 3, False),
        ("dpo", 2, False),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [("trainer", 3, True), ("trainer", 0, False), ("sft", 1, True), ("dpo", 3, None)]
        ),
    ],
)
def test_no_planted_fault_is_unknown(kind, stage, reentrant):
    on, off = (run_ranks(train, kind, stage, reentrant, disable, seconds=300) for disable in ((), "second-run"))
    assert [bits for _, bits in on] == [bits for _, bits in off] and on[0][0] == on[1][0]
    for number, (fault, incident) in enumerate(zip(STEPS, on[0][0]), 1):
        if fault is not None:
            verdict, rows, text = EXPECTED[fault]
            assert (incident.step, incident.verdict, incident.rank) == (number, verdict, 1), incident.text
            assert incident.micro_batch == 1 and text in incident.text, incident.text
            assert rows is None or incident.rows == rows, incident.text
            assert fault not in ("forward", "backward") or incident.module.endswith(LAYER)
