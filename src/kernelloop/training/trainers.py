"""What our SFT and GRPO trainers change in TRL's, through methods that those offer for it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from transformers import StoppingCriteriaList
from trl.models import unwrap_model_for_generation

from kernelloop.policy import opens_thinking
from kernelloop.rewards import JudgeReward, Scorer
from kernelloop.tasks import Task
from kernelloop.training.loop import release_gpu
from kernelloop.training.ranks import Ranks
from kernelloop.training.validation import JudgedValidation, own_randomness


class Steered:
    """Comes before TRL's trainer among a class's bases."""

    args: Any
    judged: JudgedValidation | None = None
    measured_on = ""
    """What `identify` gives for the validation."""
    resumed_step = 0

    def create_model_card(self, *_: Any, **__: Any) -> None:
        """Nothing: TRL's would name a model "None", and `save_model` writes ours."""

    def set_initial_training_values(self, *arguments: Any, **options: Any) -> tuple[Any, ...]:
        """No epochs if the checkpoint has made every step. Left alone, the trainer would make one more."""
        epochs, *rest, max_steps = super().set_initial_training_values(*arguments, **options)  # type: ignore[misc]
        return 0 if self.resumed_step >= max_steps else epochs, *rest, max_steps

    def evaluation_loop(self, *arguments: Any, **options: Any) -> Any:
        with own_randomness(self.args):
            found = self.held_out_loss(*arguments, **options)
            return found._replace(metrics=found.metrics | self.judged(self)) if self.judged else found

    def held_out_loss(self, *arguments: Any, **options: Any) -> Any:
        return super().evaluation_loop(*arguments, **options)  # type: ignore[misc]


def judge_reward(
    scorer: Scorer | None,
    tasks: Iterable[Task],
    tokenizer: Any,
    ends: Any,
    prompt: str,
    folder: Path | None,
    **options: Any,
) -> JudgeReward:
    """The reward for a model with this tokenizer and these end tokens, one of whose rendered prompts is `prompt`."""
    return JudgeReward(
        scorer,
        tasks,
        end_tokens=ends,
        decode=lambda ids: str(tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)),
        thinking=opens_thinking(prompt),
        folder=folder,
        ranks=Ranks(),
        before=release_gpu,
        **options,
    )


def generate(
    trainer: Any, prompts: list[list[int]], config: Any, options: dict[str, Any], watchers: Any = ()
) -> list[list[int]]:
    """A reply to each prompt from the model in training, up to its end token. `options` made `config`."""
    width, device, ends = max(map(len, prompts)), trainer.accelerator.device, config.eos_token_id
    ids = torch.tensor([[config.pad_token_id] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)
    unwrapped = unwrap_model_for_generation(
        trainer.model_wrapped,
        trainer.accelerator,
        generation_kwargs=options,
        gradient_checkpointing_kwargs=trainer.args.gradient_checkpointing_kwargs,
    )
    watch = StoppingCriteriaList(watchers)
    with unwrapped as model, torch.no_grad():
        whole = model.generate(input_ids=ids, attention_mask=mask, generation_config=config, stopping_criteria=watch)
    rows, ends = whole[:, width:].tolist(), [ends] if isinstance(ends, int) else ends
    return [row[: next((place for place, token in enumerate(row) if token in ends), len(row)) + 1] for row in rows]
