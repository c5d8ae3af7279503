"""Answers to fragments' tasks: those that this process knows, those on disk, and the search for the rest."""

import contextlib
import hashlib
import time
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
import triton

from kernelloop.core.errors import UserError
from kernelloop.core.files import read_text, write_atomic
from kernelloop.core.progress import Progress, say
from kernelloop.core.record import Record
from kernelloop.inference.optimizing.options import OptimizeOptions
from kernelloop.inference.solving import WRITER, Authors, Budget, Unsolved
from kernelloop.inference.writing import sanitizing, write
from kernelloop.sandbox import Judge, Settings, Status, Verdict
from kernelloop.sandbox.runtime.disk_cache import default_folder
from kernelloop.sandbox.runtime.identity import code_digest
from kernelloop.search import tune
from kernelloop.search.archive import Chores
from kernelloop.search.writer import TASKS_AT_A_TIME, compiler_digest
from kernelloop.tasks import MAX_SOURCE_BYTES, Task

FEWEST_AT_A_TIME = 6
"""A round has one candidate for each task, so it takes as many tasks as cores to keep the judge busy."""
PASSING = (Status.JUDGE_ERROR, Status.TIMEOUT)
"""Another run may well find otherwise, so these are not saved."""


class Solution(Record):
    """What the search found for one task."""

    task: str
    answer: str = ""
    """Empty unless it is correct."""
    origin: str = ""
    verdict: Verdict
    file: str | None = None


class SavedSolution(Record):
    """`verdict.json`, beside `task.py` and `kernel.py`."""

    version: Literal[1] = 1
    verified_with: str
    searched_with: str
    origin: str
    verdict: Verdict
    checksum: str


class Times(Record):
    """Milliseconds for one fragment on one kind of GPU. They are saved, so that loading measures nothing again."""

    version: Literal[1] = 1
    eager: float
    kernel_key: str = ""
    kernel: float | None = None
    compile: float | None = None


class GraphTimes(Record):
    """Milliseconds for a whole graph by each clock: with these kernels, and as Inductor compiles it."""

    version: Literal[1] = 1
    kernels: tuple[str, ...]
    clocks: dict[str, tuple[float, float]]

    @property
    def faster(self) -> bool:
        return all(ours <= theirs for ours, theirs in self.clocks.values())

    def __str__(self) -> str:
        figures = self.clocks.items()
        return "; ".join(f"{a:.4g} ms against torch.compile's {b:.4g} ms {how}" for how, (a, b) in figures)


T = TypeVar("T", Times, GraphTimes)


def unanswered(task: Task, reason: str, status: Status = Status.NO_CODE) -> Solution:
    return Solution(task=task.source, verdict=Verdict(status=status, engine="interpret", message=reason[:2000]))


class Solutions:
    """Finds each answer once. The judge starts only when one is missing, and `close` ends it."""

    def __init__(self, options: OptimizeOptions, judge: Judge | None = None) -> None:
        self._options, self._given = options, judge
        self.folder = (options.folder or default_folder() / "kernels").absolute()
        self._known: dict[str, Solution] = {}
        self._judges: dict[torch.device, Judge] = {}
        self._stack = contextlib.ExitStack()
        self._model = Authors.of(options.model, None).models.get(options.model) if options.model else None
        self._seconds = options.seconds
        """What is left for searching."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_given": None, "_model": None, "_judges": {}, "_stack": contextlib.ExitStack()}

    def close(self) -> None:
        self._judges.clear()
        self._stack.close()

    def stop_searching(self) -> None:
        self._seconds, self._given, self._model = 0, None, None
        self.close()

    def find(self, tasks: Mapping[str, Task], device: torch.device, chores: Chores) -> dict[str, Solution]:
        """For tasks by a key that tells them apart, the most important first. `chores` fill the waits for verdicts."""
        names = {key: f"{task.name}-{_hash(key, _hardware(device))[:16]}" for key, task in tasks.items()}
        for name in names.values():
            if name not in self._known and (saved := self._read(name)):
                self._known[name] = saved
        missing = {names[key]: task for key, task in tasks.items() if names[key] not in self._known}
        if missing and self._seconds > 0:
            self._search(missing, device, chores)
        late = "it has no saved kernel, and no time was left to search"
        return {key: self._known.get(names[key]) or unanswered(task, late) for key, task in tasks.items()}

    def times(self, kind: type[T], key: str, device: torch.device) -> T | None:
        try:
            return kind.model_validate_json(read_text(self._times_file(key, device), MAX_SOURCE_BYTES))
        except (UserError, ValueError):
            return None

    def save_times(self, key: str, device: torch.device, times: Times | GraphTimes) -> None:
        with contextlib.suppress(UserError):  # They are only measured again.
            write_atomic(self._times_file(key, device), times.model_dump_json())

    def _times_file(self, key: str, device: torch.device) -> Path:
        return self.folder / "times" / f"{_hash(key, _hardware(device), _verifier())[:32]}.json"

    def _search(self, tasks: Mapping[str, Task], device: torch.device, chores: Chores) -> None:
        judge, waiting = self._judge(device), iter(tasks.items())
        at_a_time = min(max(judge.settings.jobs or 0, FEWEST_AT_A_TIME), TASKS_AT_A_TIME)
        with Progress("Searching fragments", len(tasks)) as progress:
            while self._seconds > 0 and (some := dict(islice(waiting, at_a_time))):
                start = time.monotonic()
                for name, solution in zip(some, self._answers([*some.values()], judge, chores), strict=True):
                    self._known[name] = solution if solution.verdict.status in PASSING else self._save(name, solution)
                    progress.advance()
                self._seconds -= time.monotonic() - start

    def _answers(self, tasks: list[Task], judge: Judge, chores: Chores) -> Iterator[Solution]:
        budget = self._options.verdicts if judge.gpu else 1
        for task, best, verdict, declined, _ in tune(tasks, judge, budget, chores=chores):
            if best and verdict and verdict.correct:
                yield Solution(task=task.source, answer=best.code, origin=WRITER, verdict=verdict)
                continue
            if self._model:
                try:
                    written = write(task, model=self._model, judge=judge, budget=Budget(rounds=1))
                    origin = str(self._options.model)
                    yield Solution(task=task.source, answer=written.source, origin=origin, verdict=written.verdict)
                    continue
                except UserError as error:
                    say(f"{self._options.model} has no kernel for {task.name}: {error}")
                    if not isinstance(error, Unsolved) and judge.admit(task).admitted:  # Such as a server that is down.
                        yield unanswered(task, str(error), Status.JUDGE_ERROR)
                        continue
            yield Solution(task=task.source, origin=WRITER, verdict=verdict) if verdict else unanswered(task, declined)

    def _judge(self, device: torch.device) -> Judge:
        if device not in self._judges:
            where = {"device": "cuda", "gpus": (device.index,)} if device.type == "cuda" else {"device": "cpu"}
            settings = Settings.model_validate({"profile": True, "sanitize": True, "workers_per_gpu": 2} | where)
            judge = self._given or self._stack.enter_context(Judge(settings))
            if device.type == "cuda" and not judge.gpu:  # Its verdicts would be saved as this GPU's.
                raise UserError("the examples are on a GPU, but the judge has none")
            self._judges[device] = self._stack.enter_context(sanitizing(judge))
        return self._judges[device]

    def _read(self, name: str) -> Solution | None:
        """None if it is missing, damaged or stale."""
        folder = self.folder / name
        try:
            saved = SavedSolution.model_validate_json(read_text(folder / "verdict.json", MAX_SOURCE_BYTES))
            task = read_text(folder / "task.py", MAX_SOURCE_BYTES)
            answer = read_text(folder / "kernel.py", MAX_SOURCE_BYTES) if saved.verdict.correct else ""
        except (UserError, ValueError):
            return None
        if saved.checksum != _hash(name, task, answer, saved.verdict.status) or saved.verified_with != _verifier():
            return None
        if not answer and saved.searched_with != self._searcher():
            return None
        file = str(folder / "kernel.py") if answer else None
        return Solution(task=task, answer=answer, origin=saved.origin, verdict=saved.verdict, file=file)

    def _save(self, name: str, solution: Solution) -> Solution:
        folder = self.folder / name
        saved = SavedSolution(
            verified_with=_verifier(),
            searched_with=self._searcher(),
            origin=solution.origin,
            verdict=solution.verdict,
            checksum=_hash(name, solution.task, solution.answer, solution.verdict.status),
        )
        try:
            write_atomic(folder / "task.py", solution.task)
            if solution.answer:
                write_atomic(folder / "kernel.py", solution.answer)
            write_atomic(folder / "verdict.json", saved.model_dump_json(indent=2))
        except UserError as error:
            say(f"warning: {error}; a later process will search again")
            return solution
        return solution.model_copy(update={"file": str(folder / "kernel.py") if solution.answer else None})

    def _searcher(self) -> str:
        return f"writer {compiler_digest()}, {self._options.verdicts} verdicts, model {self._options.model}"


def _verifier() -> str:
    return f"judge {code_digest()[:16]}, torch {torch.__version__}, triton {triton.__version__}"


def _hardware(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "no GPU"


def _hash(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="replace")).hexdigest()
