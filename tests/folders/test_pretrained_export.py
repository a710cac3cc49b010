"""A real model goes from from_pretrained to a verified export under ZeRO-3, with no false finding."""

import pytest
from folder_checks import check, check_in_own_process
from helpers import on_ranks
from trainer_run import config, options

import ds_gradfix
from ds_gradfix.utils.lazy import torch

MODEL = "HuggingFaceTB/SmolLM2-135M"


def fine_tune(source, folder, with_lora):
    import peft
    import transformers

    class Audits(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            audits.append(ds_gradfix.last_audit(trainer.model_wrapped))

    ds_gradfix.apply(audit_every=1)
    zero = config(3, bf16={"enabled": True})
    zero["zero_optimization"].update(stage3_gather_16bit_weights_on_model_save=True, reduce_bucket_size=10**7)
    run = dict(max_steps=2, save_strategy="steps", save_steps=1, learning_rate=1e-4, per_device_train_batch_size=1)
    # The arguments come first, so that from_pretrained loads into partitions.
    arguments = transformers.TrainingArguments(**options(**run, deepspeed=zero, bf16=True, output_dir=str(folder)))
    model, audits = transformers.AutoModelForCausalLM.from_pretrained(source), []
    assert all(hasattr(param, "ds_id") for param in model.parameters())
    if with_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.arange(1000, 1032).view(4, 8)]
    trainer = transformers.Trainer(model=model, args=arguments, train_dataset=rows, callbacks=[Audits])
    trainer.train()
    trainer.save_model(str(folder / "export"))
    return [(each.step, each.findings, "gradient" in each.passed) for each in audits]


@pytest.mark.slow
@pytest.mark.pretrained
@pytest.mark.parametrize("with_lora", [False, True], ids=["full", "lora"])
def test_a_pretrained_model_reaches_a_verified_export(with_lora, tmp_path):
    from huggingface_hub import snapshot_download

    source = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    assert on_ranks(fine_tune, source, tmp_path, with_lora, seconds=1200) == [(1, [], True), (2, [], True)]
    for arguments in ([tmp_path / "export", "--against", tmp_path / "checkpoint-2"], [tmp_path / "checkpoint-2"]):
        code, text, peak = check_in_own_process(*arguments)
        print(f"{text}Peak memory: {peak} MiB")
        assert code == 0 and peak < 1024
    code, evidence = check(tmp_path / "export", "--against", tmp_path / "checkpoint-1")
    assert code == 1 and evidence["findings"].keys() == {"differs"}
