"""Runs a job inside one rank, as a user's script would. Without a DeepSpeed config, it runs under DDP."""

import contextlib
import math
import os
from typing import Any, NamedTuple, Optional

import torch

from ...utils.lazy import accelerator as device_interface
from ...utils.types import Module
from ...versions import within
from ..harness.ranks import scratch_folder
from . import workload
from .job import MICRO_BATCH, FrameworkJob

_BETAS, _EPS = (0.5, 0.9), 1.0  # With the usual small eps, Adam would hide errors of scale.

Config = Optional[dict[str, Any]]


class Trained(NamedTuple):
    model: Module
    engine: Any  # DeepSpeed's engine, or DDP's wrapper
    steps: int  # as the framework counts them
    owner: Any  # This keeps the Trainer or Accelerator alive, as the engine refers to it only weakly.


def _on_cpu() -> bool:
    return bool(device_interface().device_name() == "cpu")


def start_afresh(config: Config) -> None:
    """Resets the set-up that accelerate keeps in globals."""
    from accelerate import state

    for kind in (state.AcceleratorState, state.GradientState, state.PartialState):
        kind._shared_state.clear()
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
    if _on_cpu():  # On a CPU, accelerate would choose a single process or DDP instead of DeepSpeed.
        made = state.PartialState(cpu=True)
        if config is not None:
            made.distributed_type = state.DistributedType.DEEPSPEED


def insist_on_deepspeed(arguments: Any) -> None:
    """Selects DeepSpeed again. On a CPU, older versions of TrainingArguments reset accelerate to DDP."""
    state = arguments.distributed_state
    state.distributed_type = type(state.distributed_type).DEEPSPEED


def reloaded(job: FrameworkJob, model: Any) -> Module:
    """Saves a model of transformers, and loads it as a script does once it has a ZeRO-3 config."""
    from transformers.integrations import HfDeepSpeedConfig

    model.save_pretrained(folder := scratch_folder() / "pretrained")
    torch.distributed.barrier()
    sizes = {"train_micro_batch_size_per_gpu": MICRO_BATCH, "gradient_accumulation_steps": job.accumulation}
    _alive = HfDeepSpeedConfig({**job.deepspeed_config(), **sizes})  # transformers refers to it only weakly.
    return type(model).from_pretrained(folder)


def train(job: FrameworkJob, config: Config, model: Module, save: bool = False, resume: bool = False) -> Trained:
    """With `save`, it saves and stops at `job.resume_at`. With `resume`, it goes on from that checkpoint."""
    start_afresh(config)
    return (_with_trainer if job.loop == "trainer" else _with_accelerate)(job, config, model, save, resume)


def _with_trainer(job: FrameworkJob, config: Config, model: Module, save: bool, resume: bool) -> Trained:
    import transformers

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *args: Any) -> Any:
            return torch.utils.data.SequentialSampler(self.train_dataset)

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            if state.global_step == job.resume_at:
                control.should_save = control.should_training_stop = True

    arguments = transformers.TrainingArguments(
        output_dir=str(scratch_folder()),
        use_cpu=_on_cpu(),
        deepspeed=config,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=job.accumulation,
        num_train_epochs=job.epochs,
        optim="adamw_torch" if job.offload else "sgd",
        adam_beta1=_BETAS[0],
        adam_beta2=_BETAS[1],
        adam_epsilon=_EPS,
        learning_rate=job.learning_rate,
        lr_scheduler_type=job.schedule,
        max_grad_norm=job.clip,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        ddp_find_unused_parameters=job.moe or job.skips_experts,
    )
    if config is not None:
        insist_on_deepspeed(arguments)
    kind = job.subclass(InOrder) if job.subclass else InOrder
    trainer = kind(model=model, args=arguments, train_dataset=workload.rows(job), callbacks=[Stop()] if save else [])
    if config is None:
        _mend_ddp(trainer)
    trainer.train(resume_from_checkpoint=str(scratch_folder() / f"checkpoint-{job.resume_at}") if resume else None)
    return Trained(model, trainer.model_wrapped, trainer.state.global_step, trainer)


def exported_weights(trainer: Any) -> dict[str, torch.Tensor]:
    """Returns what save_model() writes, under the keys of the file."""
    from safetensors.torch import load_file

    trainer.save_model(str(folder := scratch_folder() / "export"))
    torch.distributed.barrier()
    return {key: weight for path in folder.glob("*.safetensors") for key, weight in load_file(path).items()}


def _mend_ddp(trainer: Any) -> None:
    """Works around Trainer's own bugs under DDP, since that run is the reference."""
    import transformers

    if within(transformers.__version__, "<4.47"):  # It steps without having reduced the gradients.
        trainer.accelerator.no_sync = lambda model: contextlib.nullcontext()
    if within(transformers.__version__, ">=5.2,<5.5"):  # It has accelerate divide the averaged loss again.
        trainer.accelerator.gradient_accumulation_steps = 1


def _with_accelerate(job: FrameworkJob, config: Config, model: Module, save: bool, resume: bool) -> Trained:
    import accelerate

    by_hand, folder = job.loop == "by_hand", str(scratch_folder() / "state")
    plugin = None if config is None else accelerate.DeepSpeedPlugin(hf_ds_config=config)
    count = 1 if by_hand else job.accumulation
    accelerator = accelerate.Accelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=count)
    optimizer = (
        torch.optim.AdamW(model.parameters(), job.learning_rate, _BETAS, _EPS)
        if job.offload
        else torch.optim.SGD(model.parameters(), job.learning_rate)
    )
    windows = job.epochs * math.ceil(job.micro_batches / job.accumulation)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step / windows))
    rows: Any = workload.rows(job)  # DataLoader takes a list, although its annotation asks for a Dataset.
    loader = torch.utils.data.DataLoader(rows, MICRO_BATCH)
    engine, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    steps = to_skip = 0
    if resume and job.resume_at:
        accelerator.load_state(folder)
        steps, to_skip = job.resume_at, job.resume_at * job.accumulation

    def step() -> None:
        if job.clip and accelerator.sync_gradients:
            accelerator.clip_grad_norm_(engine.parameters(), job.clip)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

    for index, batch in enumerate(batch for _ in range(job.epochs) for batch in loader):
        if index < to_skip:
            continue
        if by_hand:
            accelerator.sync_gradients = ends = (index + 1) % job.accumulation == 0
            accelerator.backward(engine(**batch) / job.accumulation)
            if ends:
                step()
        elif job.loop == "counting":
            accelerator.backward(engine(**batch))
            if ends := (index + 1) % job.accumulation == 0:
                step()
        else:
            with accelerator.accumulate(engine):
                accelerator.backward(engine(**batch))
                step()
            ends = accelerator.sync_gradients
        steps += ends
        if save and steps == job.resume_at:
            accelerator.save_state(folder)
            break
    return Trained(model, engine, steps, accelerator)
