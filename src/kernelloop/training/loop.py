"""Running a TRL trainer from its last whole checkpoint to a saved model."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
from accelerate.utils import DistributedType, is_peft_model
from transformers import PrinterCallback, ProgressCallback, TrainerControl, TrainerState

from kernelloop.core.errors import JudgeOutage, UserError
from kernelloop.core.files import replacing
from kernelloop.core.progress import say
from kernelloop.training import output, stopping
from kernelloop.training.callbacks import ClockCallback, NewLimits, ProgressBar, Rewarm, RunLog, history
from kernelloop.training.config import TrainConfig
from kernelloop.training.muon import Muon
from kernelloop.training.saving import KeptModels, save_checkpoint, save_final, saving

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
    defaults: dict[str, Any] = {
        "use_cpu": not gpu,
        "bf16": gpu and not options.get("fp16") and torch.cuda.is_bf16_supported(including_emulation=False),
        "dataloader_pin_memory": gpu,
        "pad_to_multiple_of": None,
        "save_total_limit": 2,
        "save_steps": 10**9,  # The clock saves.
        checkpointing: options.get("gradient_checkpointing", False),
    }
    if options.get("fsdp"):  # Otherwise each rank holds every weight's whole gradient until the step's last pass.
        defaults["accelerator_config"] = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
        if isinstance(given := options.get("accelerator_config"), dict):
            options = options | {"accelerator_config": defaults["accelerator_config"] | given}
    # `KeptModels` chooses the best model. Only a learning rate that follows the validation needs the trainer to know.
    ours = ["load_best_model_at_end"]
    if options.get("lr_scheduler_type") not in ("reduce_lr_on_plateau", "greedy"):
        ours += ["metric_for_best_model", "greater_is_better"]
    options = {key: value for key, value in options.items() if key not in ours}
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


@stopping.deferred()
def fit(
    trainer: Any,
    config: TrainConfig,
    title: str,
    shown: dict[str, str],
    *,
    too_long: int,
    stride: int = 1,
    rows_a_step: float | None = None,
    spent: Callable[[], dict[str, float]] = dict,
) -> output.Summary:
    """Train, save the model in the output folder, and clear the checkpoints away.

    `spent` gives parts of the time. `rows_a_step` is for a stream, of which only the rows that were reached count.
    """
    folder = Path(trainer.args.output_dir)
    trainer.accelerator.wait_for_everyone()
    if checkpoint := output.last_checkpoint(folder):
        _prepare_to_continue(trainer, checkpoint)
    if config.options.get("eval_steps") and not config.validates and trainer.is_world_process_zero():
        say("warning: eval_steps has no effect without eval_strategy: steps, so this run has no validation")
    clock = ClockCallback(config, output.seconds_spent(checkpoint), stride)
    prepare(trainer, config)
    for callback in (clock, Rewarm(), NewLimits(), KeptModels(trainer, config, getattr(trainer, "measured_on", ""))):
        trainer.add_callback(callback)
    with ExitStack() as stack:
        if trainer.is_world_process_zero():
            trainer.add_callback(RunLog(stack, clock, spent))
            trainer.add_callback(ProgressBar(stack, title, shown))
            if "wandb" in trainer.args.report_to:
                stack.enter_context(_wandb_run(trainer.args, title))
        _train(trainer, checkpoint)

    waited = spent().get(output.WAITING)
    summary = output.Summary(
        steps=trainer.state.global_step,
        seconds=clock.seconds,
        rows=int(trainer.state.global_step * rows_a_step) if rows_a_step else len(trainer.train_dataset),
        too_long=too_long,
        judge_seconds=waited,
        judge_share=waited and waited / clock.seconds,
        history=history(trainer.state),
    )
    save_final(trainer, config, folder)
    if trainer.args.should_save:
        output.close(folder, summary, config.keeps_checkpoints, config.keep_optimizer)
    release_gpu()
    trainer.accelerator.wait_for_everyone()
    return summary


def prepare(trainer: Any, config: TrainConfig) -> None:
    """Give a trainer its optimiser, and silence it."""
    if config.muon:
        if trainer.is_fsdp_enabled:
            raise UserError("muon needs whole matrices, which fsdp splits")
        trainer.optimizer = Muon(trainer.model, trainer.args)
    if trainer.args.use_cpu:
        _keep_freed_memory()
    trainer.remove_callback(PrinterCallback)
    trainer.remove_callback(ProgressCallback)


def _prepare_to_continue(trainer: Any, checkpoint: Path) -> None:
    logged, trainer.resumed_step = output.saved_history(checkpoint), output.step_of(checkpoint)
    if trainer.args.should_save and not (checkpoint / output.TRAINER_STATE).exists():  # It holds only final weights.
        state = TrainerState(
            epoch=output.reached(checkpoint).epoch,
            global_step=trainer.resumed_step,
            log_history=logged,
            train_batch_size=trainer.args.train_batch_size,
            stateful_callbacks=[TrainerControl()],  # type: ignore[list-item]
        )
        state.compute_steps(trainer.args, max(trainer.args.max_steps, 1))
        with replacing(checkpoint / output.TRAINER_STATE) as draft:
            state.save_to_json(str(draft))
    if is_peft_model(trainer.model) and (checkpoint / "ref").is_dir():
        # Beside the frozen copy that a KL term adds, the trainer would not load the adapter that is being trained.
        from peft import load_peft_weights, set_peft_model_state_dict

        set_peft_model_state_dict(trainer.model, load_peft_weights(str(checkpoint), device="cpu"))
    trainer.accelerator.wait_for_everyone()


def _train(trainer: Any, checkpoint: Path | None) -> None:
    try:
        trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
    except JudgeOutage as error:
        raise JudgeOutage(f"training stopped: {error}. {save_checkpoint(trainer)}") from None
    except UserError:
        raise
    except Exception:
        control = trainer.control  # A step ends with a log, a validation and a checkpoint, and each clears its flag.
        if control.should_log or control.should_evaluate or not control.should_save:
            raise
        folder = Path(trainer.args.output_dir)
        with saving(folder / f"checkpoint-{trainer.state.global_step}", folder):
            raise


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
