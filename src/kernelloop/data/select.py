"""Which judged samples are worth training on. Only a few numbers a sample are held in memory."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from kernelloop.core.errors import UserError, explain
from kernelloop.core.progress import say
from kernelloop.data.config import NOISE, Rule
from kernelloop.data.tables import Rejects, Values, missing_columns, read_table, write_table
from kernelloop.sandbox import Status

HIGH_SPEEDUP = 5.0
COLUMNS = ("task_id", "reasoning", "answer", "status", "speedup")
_NUMBERS = ("speedup", "spread", "sample", "turn", "operators")


class Contender(NamedTuple):
    """What selection needs of a judged sample."""

    turn: int
    length: int
    speedup: float | None
    sample: int
    line: int
    spread: float = 0.0
    correct: bool = True
    earlier_speedup: float | None = None

    @property
    def preference(self) -> tuple[int, int, float, int, int]:
        """Orders samples that are equally fast."""
        return self.turn, self.length, -(self.speedup or 0), self.sample, self.line


def select(
    samples: Sequence[Contender], rule: Rule, *, single_operator: bool = False, noise: float = NOISE, seed: str = ""
) -> dict[Contender, str]:
    """What `rule` keeps of one task's samples, each with the part of the rule that keeps it."""
    correct = sorted((sample for sample in samples if sample.correct), key=lambda sample: sample.preference)
    if not correct or rule == "all":
        return dict.fromkeys(correct, rule)
    if rule == "random":
        return {random.Random(seed).choice(sorted(correct, key=lambda s: (s.sample, s.turn, s.line))): rule}
    timed = {sample: sample.speedup for sample in correct if sample.speedup}
    timed = timed or {sample: sample.earlier_speedup for sample in correct if sample.earlier_speedup}
    if rule == "shortest" or not timed:
        return {correct[0]: "shortest" if rule == "shortest" else "shortest, for want of times"}

    top = max(timed, key=timed.__getitem__)
    best = next(s for s in timed if timed[s] * (1 + max(noise, s.spread, top.spread)) >= timed[top])
    if rule == "fastest":
        return {best: rule}
    kept = {sample: "above 5x" for sample in timed if timed[sample] > HIGH_SPEEDUP}
    # A later turn only mends an answer, so its length says nothing beside a first attempt's.
    if all(best.length <= rival.length for rival in samples if rival.turn == best.turn):
        kept[best] = "shortest and fastest"
    elif single_operator:
        kept.setdefault(best, "single operator")
    return kept


def _number(value: Any) -> Any:
    """Spreadsheets and pandas have their own words for no value."""
    if isinstance(value, bool):
        raise ValueError("expected a number")
    if isinstance(value, str) and value.strip().lower() in ("", "null", "none", "nan", "n/a"):
        return None
    return None if value != value else value


Real = Annotated[Annotated[float, Field(allow_inf_nan=False)] | None, BeforeValidator(_number)]
Whole = Annotated[int | None, BeforeValidator(_number)]


class _JudgedColumns(BaseModel):
    """The columns that selection reads, as any tool may have written them."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    task_id: str = Field(min_length=1)
    reasoning: Any
    answer: Any
    status: Annotated[Status, BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)]
    speedup: Real = None
    earlier_speedup: Real = None
    spread: Real = None
    sample: Whole = None
    turn: Whole = None
    operators: Whole = None


def _parse(values: Values) -> _JudgedColumns | str:
    try:
        row = _JudgedColumns.model_validate(values)
    except ValidationError as error:
        return explain(error)
    correct = row.status is Status.CORRECT
    for name in ("reasoning", "answer"):  # Not left to pydantic, which would copy each text.
        if not isinstance(values[name], str) and (values[name] is not None or correct):
            return f"{name}: expected text"
    return "speedup: Field required" if correct and "speedup" not in values else row


def select_file(
    source: Path, output: Path, rule: Rule, rejects: Rejects, *, noise: float = NOISE, seed: int = 0
) -> dict[str, Any]:
    """Write the rows of `source` that `rule` keeps, in their order, and return the counts. Reads `source` twice."""
    if output.exists() and source.exists() and output.samefile(source):
        raise UserError(f"{output} is the input too: choose another output")
    by_task, single, rows = _contenders(source, rejects)
    lines, parts = set[int](), Counter[str]()
    for name, samples in by_task.items():
        kept = select(samples, rule, single_operator=name in single, noise=noise, seed=f"{seed} {name}")
        lines.update(sample.line for sample in kept)
        parts.update(kept.values())

    def chosen() -> Iterator[Values]:
        for _, values in read_table(source, rejects, only=lines):
            row = _JudgedColumns.model_validate(values)
            spelled = (name for name in ("status", *_NUMBERS) if name in values and _is_spelled(values[name]))
            yield values | {name: getattr(row, name) for name in spelled}

    write_table(output, chosen)
    if untimed := parts["shortest, for want of times"]:
        say(f"No GPU times for {untimed:,} of {len(by_task):,} tasks: keeping the shortest correct sample of each")
    why = "".join(f"; {count:,} {part}" for part, count in parts.most_common()) if rule == "concur" else ""
    say(f"Selected {len(lines):,} of {rows:,} samples of {len(by_task):,} tasks by the rule '{rule}'{why}")
    return {"version": 1, "rule": rule, "samples": rows, "tasks": len(by_task), "kept": len(lines), "parts": parts}


def _is_spelled(value: Any) -> bool:
    return isinstance(value, str) or value != value


def _contenders(source: Path, rejects: Rejects) -> tuple[dict[str, list[Contender]], set[str], int]:
    by_task: dict[str, list[Contender]] = defaultdict(list)
    single, rows, columns = set[str](), 0, dict[str, None]()
    for line, values in read_table(source, rejects):
        if len(columns) < 1000:
            columns |= dict.fromkeys(values)
        if isinstance(row := _parse(values), str):
            rejects.add(source, line, row)
            continue
        rows += 1
        samples, correct = by_task[row.task_id], row.status is Status.CORRECT
        if correct or row.status.answers_fault:
            speedup = row.speedup if (row.speedup or 0) > 0 else None  # KernelBench writes -1 for no time.
            length = len((row.reasoning or "").strip().replace("\r\n", "\n"))
            place = row.turn or 0, length, speedup, row.sample or 0, line
            samples.append(Contender(*place, row.spread or 0, correct, row.earlier_speedup))
        if row.operators == 1:
            single.add(row.task_id)
    if columns and (missing := [name for name in COLUMNS if name not in columns]):
        raise missing_columns(source, ", ".join(missing), columns)
    if not rows:
        raise UserError(f"{source} holds no samples" + (f" ({first})" if (first := rejects.first(source)) else ""))
    return by_task, single, rows
