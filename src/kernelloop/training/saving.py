"""Writing a run's models: the final one, the best, those that the user keeps, and a checkpoint out of turn."""

import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import is_peft_model, save_fsdp_model, save_fsdp_optimizer, wait_for_everyone
from transformers import AutoModelForCausalLM, TrainerCallback
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from kernelloop.core.errors import UserError, cannot, first_line
from kernelloop.core.files import write_atomic
from kernelloop.core.progress import say
from kernelloop.training import output
from kernelloop.training.card import CARD, run_card
from kernelloop.training.config import TrainConfig


class SavingFailed(UserError):
    """A model or a checkpoint could not be written."""

    def __init__(self, target: Path, run: Path, error: Exception) -> None:
        reason = getattr(error, "strerror", None) or first_line(error)
        free, whole = shutil.disk_usage(run).free, output.last_checkpoint(run)
        then = f"continues from step {output.step_of(whole)}" if whole else "starts again"
        super().__init__(
            f"cannot save {target}: {reason} ({free / 1e6:,.0f} MB free there). Make room, and the same command {then}"
        )


@contextmanager
def saving(target: Path, run: Path) -> Iterator[None]:
    """Each library reports a full disk with an error of its own. What was half written is cleared away."""
    try:
        yield
    except Exception as error:
        failure = SavingFailed(target, run, error)
        output.drop_unsealed(run)
        raise failure from None


def save_model(trainer: Any, config: TrainConfig, folder: Path) -> None:
    """The trainer gathers the weights from wherever they are, but cannot choose their type or their shards."""
    draft = Path(trainer.args.output_dir) / "checkpoint-0"  # Never sealed, so it is cleared away whatever happens.
    as_trained = is_peft_model(trainer.model) or not (config.save_dtype or config.shard_megabytes)
    with _for_inference(trainer):
        trainer.save_model(str(folder if as_trained else draft))
    if not trainer.args.should_save:
        return
    if not as_trained:
        model = AutoModelForCausalLM.from_pretrained(
            draft, dtype=config.save_dtype or "auto", trust_remote_code=trainer.args.trust_remote_code
        )
        model.save_pretrained(folder, max_shard_size=f"{config.shard_megabytes or 50_000}MB")
        trainer.processing_class.save_pretrained(folder)
        shutil.rmtree(draft, ignore_errors=True)
    base = trainer.model.active_peft_config.base_model_name_or_path if is_peft_model(trainer.model) else None
    write_atomic(folder / CARD, run_card(config.trainer.upper(), trainer.state.global_step, base))


@contextmanager
def _for_inference(trainer: Any) -> Iterator[None]:
    """Training turns the KV cache off, and under FSDP the trainer saves nothing but a full state."""
    settings = trainer.model.config
    cached, settings.use_cache = getattr(settings, "use_cache", True), True
    plugin = trainer.accelerator.state.fsdp_plugin if trainer.is_fsdp_enabled else None
    if plugin:
        sharding = plugin.state_dict_type
        plugin.set_state_dict_type("FULL_STATE_DICT")
    try:
        yield
    finally:
        settings.use_cache = cached
        if plugin:
            plugin.set_state_dict_type(sharding)


def save_final(trainer: Any, config: TrainConfig, folder: Path) -> None:
    """The last weights, or with `load_best_model_at_end` the best."""
    wanted, best = config.options.get("load_best_model_at_end"), output.read_best(folder)
    if wanted and not best and trainer.args.should_save:
        say(f"warning: no validation gave a value for {config.best_metric}, so the last model is saved as the best")
    with saving(folder, folder):
        if not (wanted and best):
            save_model(trainer, config, folder)
        elif trainer.args.should_save:
            ignored = shutil.ignore_patterns(output.BEST_SCORE)
            shutil.copytree(folder / output.BEST, folder, ignore=ignored, dirs_exist_ok=True)


class KeptModels(TrainerCallback):
    """Saves the model whenever it validates best, and every `keep_steps` steps. These lack an optimiser."""

    def __init__(self, trainer: Any, config: TrainConfig, measured_on: str) -> None:
        self.trainer, self.config, self.measured_on = trainer, config, measured_on
        self.folder = Path(trainer.args.output_dir)
        best = output.read_best(self.folder)
        comparable = best is not None and (best.metric, best.measured_on) == (config.best_metric, measured_on)
        self._best = best.value if best and comparable else None
        self._outdated, self._warned = None if comparable else best, False

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.config.keep_steps and state.global_step % self.config.keep_steps == 0:
            self._save(self.folder / output.KEPT / f"step-{state.global_step}")

    def on_evaluate(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        metric, sign = self.config.best_metric, 1 if self.config.more_is_better else -1
        value = parts["metrics"].get(metric)
        if value is None or not math.isfinite(value):
            if args.should_save and not self._warned:
                say(f"warning: this validation has no value for {metric}, so it cannot choose the best model")
            self._warned = True
        elif self._best is None or sign * value > sign * self._best:
            if self._outdated and args.should_save:
                self._set_aside(self._outdated)
            self._best, self._outdated = value, None
            score = output.BestScore(step=state.global_step, metric=metric, value=value, measured_on=self.measured_on)
            self._save(self.folder / output.BEST, score)

    def _set_aside(self, best: output.BestScore) -> None:
        """A best model that was scored in another way may still be the better one, so it is kept."""
        target = self.folder / output.KEPT / f"step-{best.step}"
        if not target.exists():
            with cannot(f"write {target}"):
                target.parent.mkdir(exist_ok=True)
                (self.folder / output.BEST).rename(target)
        say(f"Validation has changed, so the earlier best model ({best.metric} {best.value:.4g}) is now in {target}")

    def _save(self, target: Path, score: output.BestScore | None = None) -> None:
        """`target` is whole, old or new, at every moment but that between two renames."""
        draft, old, writes = self.folder / ".saving", self.folder / ".replaced", self.trainer.args.should_save
        try:
            with saving(target, self.folder):
                save_model(self.trainer, self.config, draft)
                if writes:
                    if score:
                        write_atomic(draft / output.BEST_SCORE, score.model_dump_json())
                    shutil.rmtree(old, ignore_errors=True)
                    target.parent.mkdir(exist_ok=True)
                    if target.exists():
                        target.rename(old)
                    draft.rename(target)
                    shutil.rmtree(old, ignore_errors=True)
        finally:
            if writes:
                shutil.rmtree(draft, ignore_errors=True)
        wait_for_everyone()


def save_checkpoint(trainer: Any) -> str:
    """Save the last finished step from within the next, which the trainer has no public way to do, and say so."""
    step, accelerator, run = trainer.state.global_step, trainer.accelerator, Path(trainer.args.output_dir)
    if step == 0:
        return "No step had been made: the same command starts again"
    folder = run / f"checkpoint-{step}"
    sealed = (folder / output.SEAL).exists()
    accelerator.wait_for_everyone()  # All have looked before one seals it.
    if not sealed:
        with saving(folder, run):
            trainer.save_model(str(folder))
            if trainer.is_fsdp_enabled:
                plugin = accelerator.state.fsdp_plugin
                save_fsdp_model(plugin, accelerator, trainer.model, str(folder), adapter_only=True)
                save_fsdp_optimizer(plugin, accelerator, trainer.optimizer, trainer.model, str(folder))
            elif trainer.args.should_save:
                torch.save(trainer.optimizer.state_dict(), folder / OPTIMIZER_NAME)
            if trainer.args.should_save:
                torch.save(trainer.lr_scheduler.state_dict(), folder / SCHEDULER_NAME)
                trainer.state.save_to_json(str(folder / output.TRAINER_STATE))
        trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
        accelerator.wait_for_everyone()  # The launcher ends every rank as soon as one has left.
    return f"Step {step} is saved in {folder}: the same command continues from there"
