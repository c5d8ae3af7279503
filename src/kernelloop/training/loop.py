"""Running a TRL trainer from its last whole checkpoint to a saved model."""

import ctypes
import math
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
from accelerate.utils import DistributedType, is_peft_model, save_fsdp_model, save_fsdp_optimizer
from transformers import AutoModelForCausalLM, PrinterCallback, ProgressCallback
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

from kernelloop.core.errors import JudgeOutage, UserError
from kernelloop.core.files import write_atomic
from kernelloop.core.progress import say
from kernelloop.training import output
from kernelloop.training.callbacks import ClockCallback, ProgressBar
from kernelloop.training.config import TrainConfig
from kernelloop.training.muon import Muon

# Ranks on a CPU load their optimiser to the device "cpu:0", which PyTorch does not know, and so could never continue.
torch.serialization.register_package(19, lambda _: None, lambda storage, place: storage if place == "cpu:0" else None)


def arguments(kind: type, options: dict[str, Any], folder: Path, device: str | None) -> Any:
    """TRL's configuration class `kind`, with defaults that suit this machine under the user's `options`."""
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    if device == "cuda" and not torch.cuda.is_available():
        raise UserError("--device cuda: PyTorch finds no GPU")
    gpu = device != "cpu" and not options.get("use_cpu") and torch.cuda.is_available()
    # cuDNN's attention builds a plan for each new length, which costs far more than a small model's whole step.
    torch.backends.cuda.enable_cudnn_sdp(False)
    checkpointing = (
        "activation_checkpointing" if hasattr(kind, "activation_checkpointing") else "gradient_checkpointing"
    )
    defaults = {
        "use_cpu": not gpu,
        "bf16": gpu and not options.get("fp16") and torch.cuda.is_bf16_supported(including_emulation=False),
        "dataloader_pin_memory": gpu,
        "pad_to_multiple_of": None,
        "save_total_limit": 2,
        "save_steps": 10**9,  # The clock saves.
        checkpointing: options.get("gradient_checkpointing", False),
    }
    try:
        args = kind(**defaults | options, output_dir=str(folder))
    except (ValueError, TypeError, ImportError, RuntimeError) as error:
        raise UserError(f"{kind.__name__}: {error}") from None
    if args.fsdp and not gpu:
        # Accelerate would fall back to DDP without a word. PyTorch shards on a CPU too, which lets a launch be tried.
        args.distributed_state.distributed_type = DistributedType.MULTI_GPU
    # TRL refuses one process that sees several GPUs, and has no option to choose one. The judge may need the others.
    args._n_gpu = min(args.n_gpu, 1)
    return args


@contextmanager
def refusals() -> Iterator[None]:
    """TRL, Accelerate and vLLM check much of their settings only when a trainer is made."""
    try:
        yield
    except (ValueError, ImportError, OSError, RuntimeError) as error:
        raise UserError(f"the trainer cannot start: {str(error).strip()[:600]}") from None


def fit(
    trainer: Any,
    config: TrainConfig,
    title: str,
    shown: dict[str, str],
    *,
    too_long: int,
    stride: int = 1,
    waited: Callable[[], float] | None = None,
) -> output.Summary:
    """Train, save the model in the output folder, and clear the checkpoints away."""
    folder = Path(trainer.args.output_dir)
    trainer.accelerator.wait_for_everyone()
    checkpoint = output.last_checkpoint(folder)
    if checkpoint and not (checkpoint / TRAINER_STATE_NAME).exists():
        raise UserError(f"{checkpoint} has lost its step, so training cannot continue from it: delete it")
    clock = ClockCallback(config, output.seconds_spent(checkpoint), stride)
    if config.muon:
        if trainer.is_fsdp_enabled:
            raise UserError("muon needs whole matrices, which fsdp splits")
        trainer.optimizer = Muon(trainer.model, trainer.args)
    if trainer.args.use_cpu:
        _keep_freed_memory()
    trainer.remove_callback(PrinterCallback)
    trainer.remove_callback(ProgressCallback)
    trainer.add_callback(clock)
    with ExitStack() as stack:
        if trainer.is_world_process_zero():
            trainer.add_callback(ProgressBar(stack, title, shown))
            if "wandb" in trainer.args.report_to:
                stack.enter_context(_wandb_run(trainer.args, title))
        try:
            trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
        except JudgeOutage as error:
            raise JudgeOutage(f"training stopped: {error}. {_save_checkpoint(trainer)}") from None

    history = [
        {key: _finite(value) for key, value in row.items()} for row in trainer.state.log_history if "loss" in row
    ]
    summary = output.Summary(
        steps=trainer.state.global_step,
        seconds=clock.seconds,
        rows=len(trainer.train_dataset),
        too_long=too_long,
        judge_seconds=waited and waited(),
        judge_share=waited and waited() / clock.seconds,
        history=history,
    )
    _save(trainer, config, folder)
    if trainer.args.should_save:
        write_atomic(folder / output.SUMMARY, summary.model_dump_json(indent=1))
        for leftover in [*output.checkpoints(folder), folder / "base"]:
            shutil.rmtree(leftover, ignore_errors=True)
    release_gpu()
    trainer.accelerator.wait_for_everyone()
    return summary


def _keep_freed_memory() -> None:
    """glibc hands large tensors back to the kernel, and faulting them in again takes a quarter of a step on a CPU."""
    trim_threshold, mmap_max = -1, -4
    with suppress(AttributeError):  # Another C library.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 2**31 - 1)


def release_gpu() -> None:
    """Leave the GPU to the judge's processes. A growing KV cache can fill all of its memory with freed blocks."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def _wandb_run(args: Any, title: str) -> Any:
    """One run a stage, in its folder. Nothing leaves the machine unless WANDB_MODE says so."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    mode: Any = os.environ.get("WANDB_MODE", "offline")
    if "WANDB_MODE" not in os.environ:
        say("wandb is offline: set WANDB_MODE=online to upload, or run `wandb sync` later")
    project, folder = os.environ.get("WANDB_PROJECT", "kernelloop"), os.environ.get("WANDB_DIR", args.output_dir)
    try:
        return wandb.init(project=project, dir=folder, name=args.run_name, job_type=title, mode=mode)
    except wandb.Error as error:
        raise UserError(f"wandb cannot start: {error}") from None


def _save_checkpoint(trainer: Any) -> str:
    """Save the last finished step from within the next, which the trainer has no public way to do, and say so."""
    step, accelerator = trainer.state.global_step, trainer.accelerator
    if step == 0:
        return "No step had been made: the same command starts again"
    folder = Path(trainer.args.output_dir) / f"checkpoint-{step}"
    sealed = (folder / output.SEAL).exists()
    accelerator.wait_for_everyone()  # All have looked before one seals it.
    if not sealed:
        trainer.save_model(str(folder))
        if trainer.is_fsdp_enabled:
            plugin = accelerator.state.fsdp_plugin
            save_fsdp_model(plugin, accelerator, trainer.model, str(folder), adapter_only=True)
            save_fsdp_optimizer(plugin, accelerator, trainer.optimizer, trainer.model, str(folder))
        elif trainer.args.should_save:
            torch.save(trainer.optimizer.state_dict(), folder / OPTIMIZER_NAME)
        if trainer.args.should_save:
            torch.save(trainer.lr_scheduler.state_dict(), folder / SCHEDULER_NAME)
            trainer.state.save_to_json(str(folder / TRAINER_STATE_NAME))
        trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
        accelerator.wait_for_everyone()  # The launcher ends every rank as soon as one has left.
    return f"Step {step} is saved in {folder}: the same command continues from there"


def _save(trainer: Any, config: TrainConfig, folder: Path) -> None:
    """The trainer gathers the weights from wherever they are, but cannot choose their type or their shards."""
    trainer.model.config.use_cache = True  # Training turned it off, and inference would be very slow without it.
    if trainer.is_fsdp_enabled:  # Under any other type, the trainer would save nothing.
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    if is_peft_model(trainer.model) or not (config.save_dtype or config.shard_megabytes):
        trainer.save_model(str(folder))
        return
    draft = folder / "checkpoint-0"  # Never sealed, so it is cleared away whatever happens.
    trainer.save_model(str(draft))
    if trainer.args.should_save:
        model = AutoModelForCausalLM.from_pretrained(
            draft, dtype=config.save_dtype or "auto", trust_remote_code=trainer.args.trust_remote_code
        )
        model.save_pretrained(folder, max_shard_size=f"{config.shard_megabytes or 50_000}MB")
        trainer.processing_class.save_pretrained(folder)


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value
