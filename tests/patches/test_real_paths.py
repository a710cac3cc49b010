"""Real architectures whose ranks take different paths train under ZeRO as they do under DDP, for 30 steps."""

import pytest
from helpers import on_ranks
from paths import weights_of

import ds_gradfix
from ds_gradfix.runtime.status import installed_libraries
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.frameworks.job import FrameworkJob
from ds_gradfix.verify.frameworks.workload import LENGTH, VOCABULARY, WIDTH, language_model
from ds_gradfix.verify.harness.plugin import AUDITED, captured_messages, switch_plugin
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case

pytestmark = [pytest.mark.slow, pytest.mark.any_stack]
LIBRARIES = installed_libraries()
PICTURE = VOCABULARY - 1  # the token that stands for a patch of one


def llava():
    import transformers

    sizes = dict(hidden_size=WIDTH, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2)
    vision = transformers.CLIPVisionConfig(**sizes, image_size=8, patch_size=4)
    text = transformers.LlamaConfig(**sizes, vocab_size=VOCABULARY, use_cache=False)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=text, image_token_index=PICTURE, image_seq_length=4
    )

    def loss(model, ids):
        if ids[0, 0] % 2:
            return model(input_ids=ids, labels=ids).loss
        ids[:, 1:5] = PICTURE
        return model(input_ids=ids, pixel_values=torch.randn(len(ids), 3, 8, 8), labels=ids).loss

    return transformers.LlavaForConditionalGeneration(config), loss


def heads():
    parts = {
        "trunk": language_model(FrameworkJob()).model,
        **{str(task): torch.nn.Linear(WIDTH, 3) for task in range(3)},
    }

    def loss(model, ids):
        logits = model[str(int(ids[0, 0]) % 3)](model["trunk"](ids)[0][:, -1])
        return torch.nn.functional.cross_entropy(logits, ids[:, 1] % 3)

    return torch.nn.ModuleDict(parts), loss


def qwen3_moe():
    return language_model(FrameworkJob(moe=True)), lambda model, ids: model(input_ids=ids, labels=ids).loss


def dpo():
    policy = language_model(FrameworkJob())
    policy.gradient_checkpointing_enable({"use_reentrant": True})

    def loss(model, ids):
        chosen, rejected = (-model(input_ids=each, labels=each).loss for each in ids.chunk(2))
        return -torch.nn.functional.logsigmoid(chosen - rejected)

    return policy, loss


def train(architecture, case):
    """Without a case, it trains under DDP. Returns the change of the weights, and the engine."""

    class Task(torch.nn.Module):
        def forward(self, ids):
            return loss(self.model, ids)

    torch.manual_seed(0)
    task = Task()
    task.model, loss = architecture()
    start, optimizer = weights_of(task.train()), torch.optim.SGD(task.parameters(), 0.01)
    # DDP takes a parameter twice only in a graph that never changes.
    options = {"static_graph" if architecture is dpo else "find_unused_parameters": True}
    model = probe.build(case, task, optimizer) if case else torch.nn.parallel.DistributedDataParallel(task, **options)
    torch.manual_seed(probe.rank())
    for _ in range(30):
        value = model(torch.randint(3, PICTURE, (2, LENGTH)))
        if case:
            model.backward(value), model.step()
        else:
            value.backward(), optimizer.step(), optimizer.zero_grad()
    return weights_of(task) - start, model


@pytest.mark.parametrize(
    "architecture",
    [
        pytest.param(llava, marks=pytest.mark.skipif(LIBRARIES.meets("transformers<4.48"), reason="needs a picture")),
        heads,
        pytest.param(qwen3_moe, marks=pytest.mark.skipif(LIBRARIES.meets("transformers<4.51"), reason="no such model")),
        dpo,
    ],
)
def test_zero_matches_ddp(architecture):
    def work():
        wanted, results = train(architecture, None)[0], []
        switch_plugin(AUDITED)
        for stage in (1, 2):
            with captured_messages() as warnings:
                change, engine = train(
                    architecture, Case(stage, zero={"reduce_bucket_size": 500, "overlap_comm": True})
                )
            findings = [text for text in warnings if "Audit" in text]
            results.append((float((change - wanted).norm() / wanted.norm()) < 1e-4, findings))
        return results, ds_gradfix.status(engine).patches["routed-experts"].times_acted > 0

    # From version 5, a layer's experts share one tensor, so stock is right too.
    assert on_ranks(work) == ([(True, [])] * 2, architecture is not qwen3_moe or LIBRARIES.meets("transformers<5"))
