"""The checks of one training stage, made with the trainers' own functions. No trained weights are loaded."""

import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from kernelloop.core.errors import UserError
from kernelloop.data.records import RL_TASKS, SFT_SAMPLES
from kernelloop.pipeline.doctor.cost import StageCost
from kernelloop.pipeline.doctor.memory import Workload
from kernelloop.pipeline.doctor.types import Finding, Training
from kernelloop.policy import Messages, format_reply, opens_thinking
from kernelloop.rewards import Scorer
from kernelloop.rl import GrpoConfig
from kernelloop.rl import trainer as grpo
from kernelloop.sandbox import Judge
from kernelloop.sandbox.runtime import gpus
from kernelloop.sandbox.service import probe
from kernelloop.sandbox.types import Device
from kernelloop.sft import trainer as sft
from kernelloop.sft.samples import TrainingPair, read_samples
from kernelloop.tasks.suite import load_suite
from kernelloop.training import models, scratch
from kernelloop.training.config import Scratch, check_model

MEASURED_SAMPLES, MEASURED_TASKS = 1000, 32
LESS_MEMORY = "set gradient_checkpointing, lora or fsdp, or lower the batch size or the lengths"
REASONING = "One pass over x is enough."
EXAMPLE = TrainingPair([{"role": "user", "content": probe.TASK.source}], format_reply(REASONING, probe.ANSWER))


def examine(training: Training, judge: Judge | None, device: Device | None, measure: bool | None) -> Iterator[Finding]:
    stage = _StageChecks(training, judge, device)
    checks: list[tuple[str, Callable[[], tuple[str, str]], str]] = [
        ("settings", stage.settings, "change the key, or install what it needs"),
        ("model", stage.model, "check the key `model`; an earlier stage may have to write it first"),
        ("chat template", stage.template, "give the model a chat_template.jinja that keeps each message"),
        ("end token", stage.end_token, "end the template's assistant turn with the tokenizer's eos_token"),
        ("lengths", stage.lengths, "change max_length, max_prompt_length or max_completion_length, or the data"),
        ("memory", stage.memory, LESS_MEMORY),
        ("time", lambda: stage.time(measure), LESS_MEMORY),
    ]
    for index, (name, check, mend) in enumerate(checks):
        try:
            status, detail = ("skipped", "no model") if index > 1 and stage.tokenizer is None else check()
        except Exception as error:  # A chat template is a program of the model's, and may raise anything.
            status, detail = "fail", str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        found = {"check": f"{training.name or training.config.trainer} {name}", "status": status, "detail": detail}
        yield Finding.model_validate(found | {"mend": mend if status in ("warn", "fail") else ""})


class _StageChecks:
    """The checks of one training stage. Each gives a status and its detail, and later ones use what earlier found."""

    def __init__(self, training: Training, judge: Judge | None, device: Device | None) -> None:
        self._config, self._model, self._data, self._lora, _ = training
        self._judge, self._device, self._trust = judge, device, bool(self._config.options.get("trust_remote_code"))
        self._args: Any = None
        self._context = 0
        self._longest: tuple[int, int] | None = None
        self._rows: int | None = None
        self._usual: float | None = None
        self._cost: StageCost | None = None
        self.tokenizer: Any = None

    def settings(self) -> tuple[str, str]:
        """As one process, and on the CPU if there is no GPU, which is a finding of its own."""
        alone = type(self._config).model_validate(self._config.model_dump(exclude={"fsdp", "fsdp_config"}))
        with tempfile.TemporaryDirectory() as folder:
            trainer: Any = grpo if isinstance(alone, GrpoConfig) else sft
            self._args = trainer.arguments(alone, Path(folder), self._device if gpus.find() else "cpu")
        alone.check(self._device)
        return "ok", "TRL accepts them" + (", fsdp apart" if self._config.options.get("fsdp") else "")

    def model(self) -> tuple[str, str]:
        check_model(self._model, self._config.lora)
        if isinstance(self._model, Scratch):
            self._context = self._model.context
            self.tokenizer = scratch.train_tokenizer([probe.TASK.source + EXAMPLE.reply], self._model)
        else:
            self._context = models.context_length(self._model, self._trust)
            self.tokenizer = models.load_tokenizer(self._model, self._trust)
        name = self._model if isinstance(self._model, str) else "from scratch"
        return "ok", f"{name}, with a context of {self._context:,} tokens"

    def template(self) -> tuple[str, str]:
        [prompt] = self._render([EXAMPLE.prompt])
        if probe.TASK.source.strip() not in prompt:
            return "fail", "the user's message does not come through it whole"
        labels = [int(token) for token in sft.tokenize(self.tokenizer, [EXAMPLE])[0]["labels"] if token != sft.IGNORED]
        learnt = self.tokenizer.decode(labels, clean_up_tokenization_spaces=False)
        if REASONING not in learnt or probe.ANSWER.strip() not in learnt:
            return "fail", "reasoning and code do not come back from the tokenizer as they went in"
        notes = ["the labels hold reasoning and code"]
        if opens_thinking(prompt):
            notes.append("the prompt opens the reasoning")
        if self.tokenizer.chat_template == models.PLAIN_TEMPLATE:
            notes.append("the model has none, so a plain one is used")
        return "ok", "; ".join(notes)

    def end_token(self) -> tuple[str, str]:
        end, chat = self.tokenizer.eos_token, [*EXAMPLE.prompt, {"role": "assistant", "content": REASONING}]
        after = self.tokenizer.apply_chat_template(chat, tokenize=False).rpartition(REASONING)[2]
        if after.strip().startswith(end):
            return "ok", f"{end} ends a reply in the template, in training and in generation"
        return "warn", f"training stops at {end}, but the template ends a reply with {after[:40]!r}"

    def lengths(self) -> tuple[str, str]:
        if self._args is None:
            return "skipped", "TRL refuses the settings"
        if isinstance(self._config, GrpoConfig):
            limit, kind = grpo.prompt_limit(self._config, self._args, self._context), "prompts"
        else:
            limit, kind = min(self._args.max_length or self._context, self._context), "samples"
        self._note_longest(limit)
        allowed = f"{kind} may have {limit:,} tokens"
        if isinstance(self._model, Scratch):
            return "ok", f"{allowed}; the tokenizer that would count them is made from the data"
        if kind == "prompts" and self._judge is None:
            return "skipped", f"{allowed}; making them needs the judge"
        if self._data and not self._data.exists() and kind == "samples":
            return "warn", f"{allowed}; {self._data} does not exist yet"
        lengths = self._prompts() if kind == "prompts" else self._samples()
        over = sum(length > limit for length in lengths)
        if self._data is None or not self._data.exists():
            found = f"the data is not at hand, and a very small example has {lengths[0]:,}"
        else:
            found = f"of the first {len(lengths):,}, the longest has {max(lengths):,}, and {over:,} would be left out"
            self._note_longest(min(limit, max(lengths)))
            if kind == "samples":
                self._usual = statistics.fmean(min(length, limit) for length in lengths)
        return "fail" if over == len(lengths) else "warn" if over else "ok", f"{allowed}; {found}"

    def _note_longest(self, tokens: int) -> None:
        """As a prompt and a reply. In SFT, all but the first token is taken to have a loss."""
        is_grpo = isinstance(self._config, GrpoConfig)
        self._longest = (tokens, self._args.max_completion_length) if is_grpo else (1, tokens - 1)

    def memory(self) -> tuple[str, str]:
        if self._longest is None:
            return "skipped", "the lengths are not known"
        args, lora = self._args, self._config.lora or self._lora
        if isinstance(self._model, Scratch):
            architecture = scratch.architecture(self._model, self.tokenizer, self._model.vocabulary)
        else:
            architecture, lora = models.architecture(self._model, self._trust), lora or models.lora_of(self._model)
        generated = 0
        if isinstance(self._config, GrpoConfig) and not args.use_vllm:
            generated = args.generation_batch_size // self._config.turns
        work = Workload(architecture, lora, *self._longest, args.per_device_train_batch_size, generated)
        self._cost = StageCost(self._config, args, work, self._rows)
        return self._cost.memory()

    def time(self, measure: bool | None) -> tuple[str, str]:
        if self._cost is None or measure is False:
            return "skipped", "not measured"
        return self._cost.time(self.tokenizer, bool(measure), self._usual)

    def _file(self, name: str) -> Path | None:
        if self._data is None or not self._data.exists():
            return None
        return self._data / name if (self._data / name).exists() else self._data

    def _samples(self) -> list[int]:
        samples = read_samples(file) if (file := self._file(SFT_SAMPLES)) else [EXAMPLE]
        self._rows = len(samples) if file else None
        return [len(row["input_ids"]) for row in sft.tokenize(self.tokenizer, samples[:MEASURED_SAMPLES])]

    def _prompts(self) -> list[int]:
        assert self._judge and isinstance(self._config, GrpoConfig)
        tasks = load_suite(file) if (file := self._file(RL_TASKS)) else [probe.TASK]
        self._rows, tasks = len(tasks) if file else None, tasks[:MEASURED_TASKS]
        prompts = grpo.prompts_for(tasks, Scorer(self._judge, language=self._config.language), self._model)
        return list(map(len, models.encode(self.tokenizer, self._render([*filter(None, prompts)]))))

    def _render(self, prompts: list[Messages]) -> list[str]:
        return models.render(self.tokenizer, prompts, **self._config.options.get("chat_template_kwargs") or {})
