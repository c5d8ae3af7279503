"""How many of a suite's tasks a model solves alone through `write`: whole, or else in fragments.

    python scripts/bench_fragments.py path/to/KernelBench runs/fragments --levels 3 --model shipped

Many tasks are written at once, and their prompts share the model's batches. So two runs draw other samples, and no
time means anything. Each file is saved with its row in `results.jsonl`, and the same command continues.
"""

import json
import multiprocessing
import queue
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Annotated, Any, Self

import typer

from kernelloop import Judge, Settings, Task, UserError
from kernelloop.cli.common import DeviceOption, parse_levels, run_main
from kernelloop.core.errors import JudgeOutage
from kernelloop.core.journal import Journal
from kernelloop.core.processes import end_with_parent
from kernelloop.core.resume import guard
from kernelloop.inference import Budget, write
from kernelloop.policy import Completion, LocalModel, Messages, Sampling
from kernelloop.tasks.suite import load_suite

Replies = dict[str, Completion]
ROWS = 128
"""No further request joins a batch of this many, whose cache must leave the judge its memory."""


def replies_of(model: LocalModel, prompts: Mapping[str, Messages], sampling: Sampling) -> Replies:
    return {key: reply for batch in model.generate(prompts, sampling) for key, reply in batch.items()}


class SharedModel:
    """A `Generator` for many threads. It samples in a process of its own, since each step needs Python's lock."""

    def __init__(self, model: LocalModel, sampling: Sampling) -> None:
        self.fingerprint, self.prompt_style = model.fingerprint, model.prompt_style
        self._requests = queue.SimpleQueue[tuple[Mapping[str, Messages], Future[Replies]]]()
        threading.Thread(target=self._serve, args=(model, sampling), daemon=True).start()

    def generate(self, prompts: Mapping[str, Messages], sampling: Sampling) -> Iterator[Replies]:
        self._requests.put((prompts, answered := Future[Replies]()))
        yield answered.result()

    def _serve(self, model: LocalModel, sampling: Sampling) -> None:
        process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), end_with_parent)
        while True:
            batch = [self._requests.get()]
            while not self._requests.empty() and sum(len(prompts) for prompts, _ in batch) < ROWS:
                batch.append(self._requests.get())
            rows = {f"{n} {key}": prompt for n, (prompts, _) in enumerate(batch) for key, prompt in prompts.items()}
            try:
                replies = process.submit(replies_of, model, rows, sampling).result()
            except Exception as error:
                for _, answered in batch:
                    answered.set_exception(RuntimeError(f"the model failed: {error}"))
                continue
            for n, (prompts, answered) in enumerate(batch):
                answered.set_result({key: replies[f"{n} {key}"] for key in prompts})


class Untimed(Judge):
    """Each file's last check starts one worker, and does not wait for `torch.compile`."""

    def variant(self, **changes: Any) -> Self:
        return super().variant(**changes | {"workers_per_gpu": 1, "all_baselines": False})


def attempt(task: Task, model: SharedModel, judge: Judge, budget: Budget, output: Path) -> dict[str, Any]:
    try:
        written = write(task, model=model, judge=judge, budget=budget)
    except Exception as error:
        settled = isinstance(error, UserError) and not isinstance(error, JudgeOutage)  # Or the next run tries again.
        reason = str(error) if settled else traceback.format_exc()
        return {"task": task.name, "solved": False if settled else None, "reason": reason}
    written.save(output / "answers" / f"{task.name}.py")
    return {"task": task.name, "solved": True, "fragments": written.fragments}


def main(
    suite: Annotated[str, typer.Argument(help="Whatever `kernelloop eval --suite` takes.")],
    output: Annotated[Path, typer.Argument(help="For the rows and the files.")],
    model: str = "shipped",
    levels: Annotated[str, typer.Option(help="KernelBench levels, such as 1,2.")] = "",
    only: Annotated[list[str] | None, typer.Option(help="Take the tasks whose names match.")] = None,
    samples: Annotated[int, typer.Option(help="Fresh replies a round, of at most 4,096 tokens.")] = 4,
    rounds: Annotated[int, typer.Option(help="The first with a correct answer is the last.")] = 3,
    whole: Annotated[bool, typer.Option(help="Try a task of several fragments whole first.")] = True,
    together: Annotated[int, typer.Option(min=1, help="Tasks at a time.")] = 24,
    workers: Annotated[int, typer.Option(min=1, help="On the GPU.")] = 6,
    device: DeviceOption = None,
) -> None:
    """Write each task with the model alone, and count the files."""
    start = time.monotonic()
    tasks = load_suite(suite, levels=parse_levels(levels), only=only or ())
    budget = Budget(samples=samples, rounds=rounds, refine=0, max_new_tokens=4096, whole=whole, first_correct=True)
    shared = SharedModel(LocalModel(model, device), budget)
    with (
        Untimed(Settings(device=device, sanitize=True, workers_per_gpu=workers)) as judge,
        Journal(output / "settings.jsonl") as settings,
        Journal(output / "results.jsonl") as results,
        ThreadPoolExecutor(together) as threads,
    ):
        now = {"gpu": judge.gpu, "model": shared.fingerprint, "samples": samples, "rounds": rounds, "whole": whole}
        guard(next(iter(settings), now), now, lambda change: f"in {output}, {change}: choose another output")
        settings.append(now)
        rows = {row["task"]: row for row in results if row["solved"] is not None}
        left = [threads.submit(attempt, task, shared, judge, budget, output) for task in tasks if task.name not in rows]
        for done in as_completed(left):
            results.append(row := done.result() | {"seconds": round(time.monotonic() - start)})
            rows[row["task"]] = row
            print(json.dumps(row), flush=True)
    found = [rows[task.name] for task in tasks]
    solved = [row for row in found if row["solved"]]
    counts = {"solved": len(solved), "in_fragments": sum(bool(row["fragments"]) for row in solved)}
    print(json.dumps({"tasks": len(found), **counts, "unjudged": sum(row["solved"] is None for row in found)}))


if __name__ == "__main__":
    run_main(lambda: typer.run(main))
