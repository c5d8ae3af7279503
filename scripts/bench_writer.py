"""The writer against `torch.compile` in a CUDA graph: its first choice, and the best that search finds.

    python scripts/bench_writer.py path/to/KernelBench runs/writer --levels 1,2,3 --search 40 --max-autotune 20

Each result is printed and saved as it comes, and the same command continues. `results.jsonl` has a row for each task
and table, and `trials.jsonl` one for each schedule that search timed. Without a GPU it counts what is correct.
"""

import json
import math
import os
import random
import statistics
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelloop import Judge, Settings, Status, Task, Verdict
from kernelloop.cli.common import DeviceOption, parse_levels, run_main
from kernelloop.compiler import Compiler, Schedule
from kernelloop.core.journal import Journal
from kernelloop.core.progress import printable
from kernelloop.core.resume import guard
from kernelloop.sandbox.types import Baseline
from kernelloop.search import DiskArchive, WriterProposer, search
from kernelloop.search.disk import gpu_folder
from kernelloop.search.schedules import NOISE
from kernelloop.search.winners import Winners
from kernelloop.search.writer import MAX_BUDGET, compiler_for, graphs_or_reasons
from kernelloop.tasks.suite import load_suite

Row = dict[str, Any]
FIRST, SEARCH, AUTOTUNED = "first choice", "search", "over max-autotune"
FIGURES = {"status", "message", "launches", "time_ms", "baseline_ms", "speedup", "spread", "gpu", "profile", "stages"}
DEEP = 40
"""A task with more ops needs cores more than the GPU. It runs beside the others, and gets a quarter of the budget."""
SEARCHED_TOGETHER = 24
FIRST_SHARE, STARTING_SHARE = 0.5, 0.8
"""Of `--seconds`: when first choices make way for searches, and when nothing more is begun."""


class Bench:
    """One run: its rows so far, by table and task, and the jobs that add to them from any thread."""

    def __init__(self, judge: Judge, output: Path, budget: int, seconds: float, start: float) -> None:
        self.judge, self._output, self._budget, self._seconds, self._start = judge, output, budget, seconds, start
        self._results, self._trials = Journal(output / "results.jsonl"), Journal(output / "trials.jsonl")
        self.lock = threading.Lock()
        self.rows: dict[str, dict[str, Row]] = defaultdict(dict)
        for row in self._results:
            self.rows[row["table"]][row["task"]] = row
        self.trials = {(row["task"], row["sample"]): row for row in self._trials}
        self._winners = Winners(gpu_folder(output / "archive", judge) / "winners.jsonl")

    def close(self) -> None:
        self._results.close()
        self._trials.close()

    def left(self, share: float = 1) -> float:
        """Seconds until this share of the time is spent."""
        return self._start + share * self._seconds - time.monotonic()

    def run(self, table: str, task: Task, job: Callable[[Task], Row | None], share: float = STARTING_SHARE) -> None:
        """Unless it is done, or too late. Whatever goes wrong costs this one row, which the next run makes again."""
        if self.rows[table].get(task.name, {}).get("final") or self.left(share) < 0:
            return
        try:
            row = job(task)
        except Exception:
            row = {"status": Status.JUDGE_ERROR, "message": traceback.format_exc(limit=-2)}
        if row is None:
            return
        final = row["status"] != Status.JUDGE_ERROR and row.get("final", True)
        row = row | {"version": 1, "table": table, "task": task.name, "group": task.group, "final": final}
        timed = row.get("speedup") and f"{row['speedup']:.2f}x, {row['time_ms']:.4g} ms"
        said = timed or ("" if row["status"] == Status.CORRECT else row["message"][-300:])
        line = f"{time.monotonic() - self._start:.0f} s, {table}: {task.name}: {row['status']} {said}"
        with self.lock:
            self._results.append(row)
            self.rows[table][task.name] = row
            print(printable(line), flush=True)

    def first_choice(self, task: Task) -> Row:
        (graph,) = graphs_or_reasons([task], self.judge)
        start = time.thread_time()
        compiler = graph if isinstance(graph, str) else compiler_for(task, graph, self.judge.settings.policy)
        if isinstance(compiler, str):
            return {"status": "declined", "message": compiler}
        answer = compiler.answer()
        facts = {"write_ms": 1000 * (time.thread_time() - start), "ops": len(graph.called())}
        units = [[unit.kind, unit.sizes, unit.steps, str(unit.choice)] for unit in compiler.units()]
        return facts | {"collapsed": compiler.collapsed, "units": units} | judged(self.judge, task, answer)

    def searched(self, task: Task) -> Row | None:
        """A winner is judged again, since the least of many times is partly luck."""
        first = self.rows[FIRST].get(task.name, {})
        if "answer" not in first or first["status"] == Status.BAD_TASK:
            return first or None
        graphs = {task: self.judge.graph(task)}
        compiler = Compiler(graphs[task], task.source)
        budget = math.ceil(self._budget / 4) if first["ops"] > DEEP else self._budget
        proposer = WriterProposer(graphs, self.judge, budget, winners=self._winners)
        archive = DiskArchive(self._output / "archive", self.judge, graphs)

        def done() -> bool:
            scored = {each.key: (each, verdict) for each, verdict in archive.scored() if each.author == proposer.author}
            for candidate, verdict in scored.values():
                if (task.name, candidate.sample) not in self.trials:
                    parent, before = scored.get(candidate.parent) or next(iter(scored.values()))
                    row = {"task": task.name, "sample": candidate.sample, "parent": parent.sample} | figures(verdict)
                    row |= {"changes": changes(compiler, parent.schedule, candidate.schedule)}
                    row |= {"gain": before.time_ms and verdict.time_ms and before.time_ms / verdict.time_ms}
                    with self.lock:
                        self._trials.append(row)
                        self.trials[task.name, candidate.sample] = row
            return self.left(STARTING_SHARE) < 0

        search([proposer], archive, proposer.rounds, done=done)
        facts: Row = {"final": self.left(STARTING_SHARE) >= 0}
        with self.lock:
            _, best, _, _, facts["verdicts"] = proposer.results(archive)[task]
        if best is None or best.code == first["answer"]:
            return first | facts
        facts |= {"collapsed": first["collapsed"], "changes": changes(compiler, compiler.first(), best.schedule)}
        return facts | judged(self.judge, task, best.code)

    def autotuned(self, patient: Judge, task: Task) -> Row | None:
        best = self.rows[SEARCH].get(task.name) or self.rows[FIRST].get(task.name, {})
        if best.get("status") != Status.CORRECT:
            return None
        return {"collapsed": best["collapsed"]} | judged(patient, task, best["answer"])


def figures(verdict: Verdict) -> Row:
    return verdict.model_dump(mode="json", include=FIGURES)


def judged(judge: Judge, task: Task, answer: str) -> Row:
    return figures(judge.judge(task, answer)) | {"answer": answer}


def changes(compiler: Compiler, before: Schedule, after: Schedule) -> list[Row]:
    changed = (unit for unit in compiler.units(after) if before.get(unit.name, unit.choice) != unit.choice)
    return [{"kind": u.kind, "sizes": u.sizes, "from": str(before[u.name]), "to": str(u.choice)} for u in changed]


def run_all(bench: Bench, chosen: Mapping[str, list[Task]]) -> None:
    """A few first choices are under way at a time, so that results come steadily. Searches advance side by side."""
    judge, searched = bench.judge, set(chosen[SEARCH])
    workers = judge.settings.workers_per_gpu if judge.gpu else 1
    share = FIRST_SHARE if searched else STARTING_SHARE

    def deep_task(task: Task) -> None:
        bench.run(FIRST, task, bench.first_choice)
        if task in searched:
            bench.run(SEARCH, task, bench.searched)

    with ThreadPoolExecutor(max(workers // 2, 1)) as aside, ThreadPoolExecutor(workers + 2) as pool:
        firsts = {}
        for task, trace in zip(chosen[FIRST], judge.trace_many(chosen[FIRST]), strict=True):
            if trace and len(trace.ops) > DEEP:
                aside.submit(deep_task, task)
            else:
                firsts[task] = pool.submit(bench.run, FIRST, task, bench.first_choice, share)
        wait([pool.submit(int)])  # Every first choice has then begun.

        def search_after_first(task: Task) -> None:
            firsts[task].result()
            bench.run(SEARCH, task, bench.searched)

        with ThreadPoolExecutor(SEARCHED_TOGETHER) as searches:
            searches.map(search_after_first, [task for task in chosen[SEARCH] if task in firsts])
        for task in firsts:  # Those that made way.
            if task.name not in bench.rows[FIRST] and firsts[task].done():
                pool.submit(bench.run, FIRST, task, bench.first_choice)
    if chosen[AUTOTUNED]:
        with judge.variant(baseline="max-autotune") as patient, ThreadPoolExecutor(workers) as pool:
            for task in chosen[AUTOTUNED]:
                pool.submit(bench.run, AUTOTUNED, task, lambda task: bench.autotuned(patient, task))


def sampled(tasks: list[Task], count: int | None, seed: int) -> list[Task]:
    """So many of each group, in an order that takes the groups in turn. A larger count keeps a smaller one's tasks."""
    groups = defaultdict(list)
    for task in sorted(tasks, key=lambda task: random.Random(f"{seed} {task.name}").random()):
        groups[task.group].append(task)
    return [task for turn in zip_longest(*(each[:count] for each in groups.values())) for task in turn if task]


def table(rows: Mapping[str, Mapping[str, Row]], chosen: Mapping[str, list[Task]]) -> Iterator[str]:
    yield "| | group | tasks run | correct | declined | refused | geometric mean | median | wins | without collapsed |"
    yield "| --- " * 10 + "|"
    for name, tasks in chosen.items():
        for group in sorted({task.group for task in tasks}):
            wanted = [task.name for task in tasks if task.group == group]
            found = [rows[name][task] for task in wanted if task in rows[name]]
            counts = [sum(row["status"] == status for row in found) for status in ("correct", "declined", "bad_task")]
            timed = [row for row in found if row.get("speedup")]
            every, plain = [row["speedup"] for row in timed], [row["speedup"] for row in timed if not row["collapsed"]]
            speeds = ["no times", "", "", ""]
            if every:
                speeds[:2] = f"{statistics.geometric_mean(every):.2f}", f"{statistics.median(every):.2f}"
                speeds[2] = f"{sum(speedup > 1 for speedup in every)} of {len(every)}"
            if plain:
                speeds[3] = f"{statistics.geometric_mean(plain):.2f} on {len(plain)}"
            spent = [row["verdicts"] for row in found if "verdicts" in row]
            title = f"{name}, a median of {statistics.median_low(spent)} verdicts" if spent else name
            cells = [title, printable(group), f"{len(found)} of {len(wanted)}", *map(str, counts), *speeds]
            yield f"| {' | '.join(cells)} |"


def writing_times(rows: Iterable[Row]) -> str:
    written = [row for row in rows if "write_ms" in row]
    parts = {"all tasks": written, "4 to 8 ops": [row for row in written if 4 <= row["ops"] <= 8]}
    medians = {
        name: round(statistics.median(row["write_ms"] for row in part), 1) for name, part in parts.items() if part
    }
    return f"Median ms of a core to write an answer: {json.dumps(medians)}"


def what_gained(trials: Iterable[Row]) -> Iterator[str]:
    """For each change of method, and for changes of tiles alone, how it did against the schedule that it varied."""
    gains = defaultdict(list)
    for trial in trials:
        if trial["gain"] and len(trial["changes"]) == 1:
            (change,) = trial["changes"]
            ends = (" ".join(word for word in change[end].split() if word.isidentifier()) for end in ("from", "to"))
            gains[change["kind"], *ends].append(trial["gain"])
    yield "| unit | from | to | trials | gained | geometric mean | best |"
    yield "| --- " * 7 + "|"
    for names, found in sorted(gains.items(), key=lambda item: -max(item[1]))[:30]:
        cells = len(found), sum(gain > 1 + NOISE for gain in found), statistics.geometric_mean(found), max(found)
        yield "| {} | {} | {} | {} | {} | {:.2f} | {:.2f} |".format(*names, *cells)


def main(
    suite: Annotated[str, typer.Argument(help="Whatever `kernelloop eval --suite` takes.")],
    output: Annotated[Path, typer.Argument(help="For the rows and the archive. Use a new one for new code.")],
    levels: Annotated[str, typer.Option(help="KernelBench levels, such as 1,2.")] = "",
    sample: Annotated[int | None, typer.Option(min=1, help="Tasks of each group.", show_default="all")] = None,
    search: Annotated[int, typer.Option(min=0, help="Of those, how many to search on.")] = 0,
    budget: Annotated[int, typer.Option(min=1, max=MAX_BUDGET, help="Verdicts for each of them.")] = 32,
    max_autotune: Annotated[int, typer.Option(min=0, help="And how many to hold against that mode.")] = 0,
    baseline: Annotated[Baseline, typer.Option(help="eager is quicker to measure.")] = "compile",
    seed: int = 0,
    seconds: Annotated[float, typer.Option(help="Print what there is after this long, and end.")] = math.inf,
    timeout: Annotated[float, typer.Option(help="Seconds for each stage of an answer.")] = 120,
    workers: Annotated[int, typer.Option(min=1, help="On the GPU. Each compiles one baseline at a time.")] = 10,
    device: DeviceOption = None,
) -> None:
    """Measure the writer's first choice and its search, and print the table."""
    start = time.monotonic()
    tasks = sampled(load_suite(suite, levels=parse_levels(levels)), sample, seed)
    chosen = {FIRST: tasks, SEARCH: sampled(tasks, search, seed), AUTOTUNED: sampled(tasks, max_autotune, seed)}
    settings = Settings(device=device, baseline=baseline, profile=True, timeout=timeout, workers_per_gpu=workers)
    with Judge(settings) as judge:
        now = {"gpu": judge.gpu, "baseline": baseline, "budget": budget}
        with Journal(output / "settings.jsonl") as saved:
            guard(next(iter(saved), now), now, lambda change: f"in {output}, {change}: choose another output")
            saved.append(now)
        bench = Bench(judge, output, budget, seconds, start)
        running = threading.Thread(target=run_all, args=(bench, chosen), daemon=True)
        running.start()
        running.join(min(bench.left(), threading.TIMEOUT_MAX))
        with closing(bench), bench.lock:
            print("", *what_gained(bench.trials.values()), sep="\n")
            print(f"\nSpeed over {baseline} in a CUDA graph, of the correct answers, on {judge.gpu or 'no GPU'}")
            print(*table(bench.rows, chosen), writing_times(bench.rows[FIRST].values()), sep="\n")
            if running.is_alive():  # A compilation cannot be interrupted. The judge's processes end with this one.
                sys.stdout.flush()
                os._exit(0)


if __name__ == "__main__":
    run_main(lambda: typer.run(main))
