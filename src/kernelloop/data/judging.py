"""The judge stage: admits the tasks that get no answers, then judges samples until they or the time run out."""

import threading
import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import islice

from kernelloop.core.journal import Journal
from kernelloop.core.progress import Progress, say, track
from kernelloop.data import records
from kernelloop.data.config import CurateConfig
from kernelloop.data.folder import Folder
from kernelloop.data.records import AdmissionRow, Judged, SampleKey, SampleRow, TaskRow
from kernelloop.data.tables import write_table
from kernelloop.policy.feedback import noting_cut_off
from kernelloop.sandbox import Judge, Status

IN_FLIGHT_PER_JOB = 6
BACKLOG = 1024
_FIGURES = {"status", "message", "engine", "launches", "speedup", "time_ms", "spread", "kernel_share", "gpu"}


def judge_samples(config: CurateConfig, judge: Judge, folder: Folder) -> None:
    tasks = folder.tasks()
    admit([row for row in tasks.values() if row.split != "train"], judge, folder)
    with closing(JudgingQueue(config, judge, folder)) as queue:
        queue.judge()
    # A training task was admitted or refused along with its first answer, at no further cost.
    known = admitted(folder)
    with Journal(folder / records.ADMISSIONS) as journal:
        journal.append(*(row.model_dump() for name, row in queue.admissions.items() if name not in known))
    if config.rl_tasks is None and not queue.out_of_time:
        admit([row for row in tasks.values() if row.split == "train" and row.name not in queue.seen], judge, folder)


def admitted(folder: Folder) -> set[str]:
    return {row.name for row in folder.rows(records.ADMISSIONS, AdmissionRow) if row.admitted}


def admit(rows: list[TaskRow], judge: Judge, folder: Folder) -> None:
    """Only an admission is final: a refused task is tried again, and a failure of the judge is not even saved."""
    done = admitted(folder)
    if todo := [row.task for row in rows if row.name not in done]:
        with Journal(folder / records.ADMISSIONS) as journal:
            for admission in track(judge.admit_many(todo), "Admitting", len(rows), len(rows) - len(todo)):
                if not admission.judge_failed:
                    journal.append(AdmissionRow(**admission.model_dump()).model_dump())


class JudgingQueue:
    """Judges samples in the background, and saves each verdict as it comes. Close it when you are done."""

    def __init__(self, config: CurateConfig, judge: Judge, folder: Folder) -> None:
        self._judge, self._folder, self._tasks = judge, folder, folder.tasks()
        self._limit = config.judge_seconds or float("inf")
        self._wants_a_gpu = (Status.UNCHECKED, Status.CORRECT) if config.retime else (Status.UNCHECKED,)
        self._threads = ThreadPoolExecutor(IN_FLIGHT_PER_JOB * (judge.settings.jobs or 1))
        self._pending, self._asked, self._lock = deque[Future[None]](), set[SampleKey](), threading.RLock()
        self._running, self._seconds, self._since = 0, 0.0, 0.0
        self.seen, self.admissions = set[str](), dict[str, AdmissionRow]()
        self.judged = self.correct = 0
        self._load()
        self._journal = Journal(folder / records.JUDGED)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._journal.close()

    @property
    def note(self) -> str:
        return f"{self.correct:,} of {self.judged:,} judged are correct" if self.judged else ""

    @property
    def out_of_time(self) -> bool:
        return self._tick() >= self._limit

    def offer(self, samples: Iterable[SampleRow], shared_gpu: bool) -> None:
        """Never waits or fails, so no reply is held up or lost. `judge` finds what was left, and raises."""
        self._pending = deque(future for future in self._pending if not future.done() or future.exception())
        for sample in islice(samples, max(0, BACKLOG - len(self._pending))):
            self._submit(sample, shared_gpu)

    def judge(self) -> None:
        """Judge every saved sample that has no verdict, until the time runs out."""
        keys = {sample.key for sample in self._folder.rows(records.SAMPLES, SampleRow)}
        if stray := sorted({key[0] for key in keys} - set(self._tasks)):
            say(f"Passing over the answers to {len(stray):,} tasks that {records.TASKS} lacks, such as {stray[0]}")
        wanted = {key for key in keys if key[0] in self._tasks} | self._asked

        def wait(most_pending: int) -> None:
            while len(self._pending) > most_pending:
                self._pending.popleft().result()
                progress.advance(self.judged - progress.done, f"{self.correct:,} correct")

        with Progress("Judging", len(wanted), self.judged) as progress:
            for sample in self._folder.rows(records.SAMPLES, SampleRow):
                if self.out_of_time or len(self._asked) == len(wanted):
                    break
                if sample.key in wanted and sample.key not in self._asked:
                    self._submit(sample, shared_gpu=False)
                    wait(BACKLOG)
            wait(0)
        if self.judged < len(wanted):
            say(f"judge_seconds ran out: going on with {self.judged:,} of {len(wanted):,} samples; raise it for more")

    def _load(self) -> None:
        """Verdicts that this judge may better are taken out, so that the file has one a sample."""
        stale = False
        for row in self._folder.rows(records.JUDGED, Judged):
            if row.gpu or not self._judge.gpu:  # Hours on a CPU leave a GPU its own minutes.
                self._seconds = max(self._seconds, row.elapsed)
            if self._may_better(row):
                stale = True
            else:
                self._count(row)
        if stale:
            lasting = (row for row in self._folder.rows(records.JUDGED, Judged) if not self._may_better(row))
            write_table(self._folder / records.JUDGED, lambda: (row.model_dump(mode="json") for row in lasting))

    def _may_better(self, row: Judged) -> bool:
        if row.status is Status.UNSUPPORTED:
            return self._judge.settings.engine == "live" and row.engine != "live"
        wants_a_gpu = row.status in self._wants_a_gpu and not row.gpu
        return row.status is Status.JUDGE_ERROR or (wants_a_gpu and bool(self._judge.gpu))

    def _count(self, row: Judged) -> None:
        self._asked.add(row.key)
        self.seen.add(row.task_id)
        self.judged += 1
        self.correct += row.status is Status.CORRECT
        if row.status is Status.CORRECT:
            self.admissions[row.task_id] = AdmissionRow(name=row.task_id, admitted=True)
        elif row.status is Status.BAD_TASK:
            self.admissions.setdefault(row.task_id, AdmissionRow(name=row.task_id, admitted=False, reason=row.message))

    def _tick(self, started: int = 0, ended: int = 0) -> float:
        """The seconds spent on samples so far. The clock stands still while the judge waits for a teacher."""
        with self._lock:
            now = time.monotonic()
            self._seconds += now - self._since if self._running else 0
            self._running, self._since = self._running + started - ended, now
            return self._seconds

    def _submit(self, sample: SampleRow, shared_gpu: bool) -> None:
        self._asked.add(sample.key)
        self._pending.append(self._threads.submit(self._judge_one, sample, shared_gpu))

    def _judge_one(self, sample: SampleRow, shared_gpu: bool) -> None:
        if self.out_of_time:
            return
        self._tick(started=1)
        verdict = self._judge.judge(self._tasks[sample.task_id].task, sample.answer)
        verdict = noting_cut_off(verdict, sample.finish == "length")
        row = Judged(
            **sample.model_dump(),
            **verdict.model_dump(include=_FIGURES),
            operators=self._tasks[sample.task_id].operators,
            shared_gpu=shared_gpu,
            policy=self._judge.settings.policy or "library",
            target=self._judge.target,
            elapsed=self._tick(ended=1),
        )
        with self._lock:
            self._journal.append(row.model_dump(mode="json"))
            self._count(row)
