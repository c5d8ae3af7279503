"""The writer against `torch.compile` in a CUDA graph: its first choice, and the best that search finds.

    python scripts/bench_writer.py path/to/KernelBench runs/writer --levels 1,2,3 --search 40 --max-autotune 20

Each result is printed and saved as it comes, and the same command continues. Without a GPU it counts what is correct.
"""

import json
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelloop import Judge, Settings, Status, Task
from kernelloop.cli.common import DeviceOption, run_main
from kernelloop.core.journal import Journal
from kernelloop.core.progress import printable
from kernelloop.core.resume import guard
from kernelloop.sandbox.types import Baseline
from kernelloop.search import tune
from kernelloop.search.writer import compiler_for, graphs_or_reasons
from kernelloop.tasks.suite import load_suite

Row = dict[str, Any]
FIRST, SEARCH, AUTOTUNED = "first choice", "search", "over max-autotune"
FIGURES = {"status", "message", "launches", "time_ms", "baseline_ms", "speedup", "gpu", "profile"}
MAX_AUTOTUNE = """

import torch._inductor.config

torch._inductor.config.max_autotune = torch._inductor.config.coordinate_descent_tuning = True
"""
"""What that mode sets, but for its CUDA graph, which the judge makes. A task's text runs where its baseline does."""
SEARCHED_TOGETHER = 8


class Results:
    """The rows so far, by table and task."""

    def __init__(self, journal: Journal, seconds: float) -> None:
        self._journal, self._deadline = journal, time.monotonic() + seconds
        self.rows: dict[str, dict[str, Row]] = defaultdict(dict)
        for row in journal:
            self.rows[row["table"]][row["task"]] = row

    def missing(self, table: str, tasks: Iterable[Task]) -> Iterator[Task]:
        """Until the time is up."""
        return (task for task in tasks if task.name not in self.rows[table] and time.monotonic() < self._deadline)

    def add(self, table: str, task: Task, row: Row) -> None:
        row = {"version": 1, "table": table, "task": task.name, "group": task.group} | row
        if row["status"] != Status.JUDGE_ERROR:
            self._journal.append(row)
            self.rows[table][task.name] = row
        timed = row.get("speedup") and f"{row['speedup']:.2f}x, {row['time_ms']:.4g} ms"
        said = timed or ("" if row["status"] == Status.CORRECT else row["message"][:200])
        print(printable(f"{table}: {task.name}: {row['status']} {said} {row.get('changes', '')}"), flush=True)


def judged(judge: Judge, task: Task, answer: str) -> Row:
    return judge.judge(task, answer).model_dump(mode="json", include=FIGURES) | {"answer": answer}


def first_choice(judge: Judge, task: Task) -> Row:
    (graph,) = graphs_or_reasons([task], judge)
    start = time.thread_time()
    compiler = graph if isinstance(graph, str) else compiler_for(task, graph, judge.settings.policy)
    if isinstance(compiler, str):
        return {"status": "declined", "message": compiler}
    answer = compiler.answer()
    facts = {"write_ms": 1000 * (time.thread_time() - start), "ops": len(graph.called())}
    schedule = {unit: str(choice) for unit, choice in compiler.first().items()}
    return facts | {"collapsed": compiler.collapsed, "schedule": schedule} | judged(judge, task, answer)


def run_first_choices(judge: Judge, tasks: list[Task], results: Results) -> None:
    """A few tasks are under way at a time, so that results come steadily, and the time limit holds."""
    waiting, running = results.missing(FIRST, tasks), dict[Future[Row], Task]()
    with ThreadPoolExecutor(width := judge.backend.threads // 2) as pool:
        while True:
            running |= {pool.submit(first_choice, judge, task): task for task in islice(waiting, width - len(running))}
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                results.add(FIRST, running.pop(future), future.result())


def run_searches(judge: Judge, tasks: list[Task], results: Results, budget: int, archive: Path) -> None:
    """A winner is judged again, since the least of many times is partly luck."""
    waiting = results.missing(SEARCH, (task for task in tasks if task.name in results.rows[FIRST]))
    while some := list(islice(waiting, SEARCHED_TOGETHER)):
        for task, best, _, declined, verdicts in tune(some, judge, budget, archive):
            first = results.rows[FIRST][task.name]
            if best is None:
                results.add(SEARCH, task, {"status": "declined", "message": declined})
                continue
            before = first.get("schedule", {})
            changes = [
                f"{unit}: {before.get(unit)} -> {now}"
                for unit, now in best.schedule.items()
                if before.get(unit) != str(now)
            ]
            facts = {"collapsed": first.get("collapsed"), "verdicts": verdicts, "changes": "; ".join(changes)}
            results.add(SEARCH, task, facts | judged(judge, task, best.code))


def run_max_autotune(judge: Judge, tasks: list[Task], results: Results) -> None:
    """On workers of their own, since the setting stays in a process, and one at a time, since Inductor times."""
    with judge.variant(baseline="compile", workers_per_gpu=1, timeout=900) as patient:
        for task in results.missing(AUTOTUNED, tasks):
            best = results.rows[SEARCH].get(task.name) or results.rows[FIRST].get(task.name, {})
            if "answer" in best:
                row = judged(patient, Task(task.name, task.source + MAX_AUTOTUNE), best["answer"])
                results.add(AUTOTUNED, task, {"collapsed": best.get("collapsed")} | row)


def sampled(tasks: list[Task], count: int | None, seed: int) -> list[Task]:
    """So many of each group, in an order that takes the groups in turn. A larger count keeps a smaller one's tasks."""
    groups = defaultdict(list)
    for task in sorted(tasks, key=lambda task: random.Random(f"{seed} {task.name}").random()):
        groups[task.group].append(task)
    return [
        task for _, task in sorted((p for each in groups.values() for p in enumerate(each[:count])), key=lambda p: p[0])
    ]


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
            figures = ["no times", "", "", ""]
            if every:
                figures[:2] = f"{statistics.geometric_mean(every):.2f}", f"{statistics.median(every):.2f}"
                figures[2] = f"{sum(speedup > 1 for speedup in every)} of {len(every)}"
            if plain:
                figures[3] = f"{statistics.geometric_mean(plain):.2f} on {len(plain)}"
            cells = [name, printable(group), f"{len(found)} of {len(wanted)}", *map(str, counts), *figures]
            yield f"| {' | '.join(cells)} |"


def writing_times(rows: Iterable[Row]) -> str:
    written = [row for row in rows if "write_ms" in row]
    parts = {"all tasks": written, "4 to 8 ops": [row for row in written if 4 <= row["ops"] <= 8]}
    medians = {
        name: round(statistics.median(row["write_ms"] for row in part), 1) for name, part in parts.items() if part
    }
    return f"Median ms of a core to write an answer: {json.dumps(medians)}"


def main(
    suite: Annotated[str, typer.Argument(help="Whatever `kernelloop eval --suite` takes.")],
    output: Annotated[Path, typer.Argument(help="For results.jsonl and the archive. Use a new one for new code.")],
    levels: Annotated[str, typer.Option(help="KernelBench levels, such as 1,2.")] = "",
    sample: Annotated[int | None, typer.Option(min=1, help="Tasks of each group.", show_default="all")] = None,
    search: Annotated[int, typer.Option(min=0, help="Of those, how many to search on.")] = 0,
    budget: Annotated[int, typer.Option(min=1, help="Verdicts for each of them.")] = 32,
    max_autotune: Annotated[int, typer.Option(min=0, help="And how many to hold against that mode.")] = 0,
    baseline: Annotated[Baseline, typer.Option(help="eager is quicker to measure.")] = "compile",
    seed: int = 0,
    seconds: Annotated[float, typer.Option(help="Start no task after this long.")] = float("inf"),
    timeout: Annotated[float, typer.Option(help="Seconds for each stage of an answer.")] = 120,
    device: DeviceOption = None,
) -> None:
    """Measure the writer's first choice and its search, and print the table."""
    tasks = sampled(load_suite(suite, levels=[int(level) for level in levels.split(",") if level]), sample, seed)
    chosen = {FIRST: tasks, SEARCH: sampled(tasks, search, seed), AUTOTUNED: sampled(tasks, max_autotune, seed)}
    settings = Settings(device=device, baseline=baseline, profile=True, timeout=timeout)
    with Journal(output / "results.jsonl") as journal, Judge(settings) as judge:
        now = {"gpu": judge.gpu, "baseline": baseline, "budget": budget}
        with Journal(output / "settings.jsonl") as saved:
            guard(next(iter(saved), now), now, lambda change: f"in {output}, {change}: choose another output")
            saved.append(now)
        results = Results(journal, seconds)
        run_first_choices(judge, tasks, results)
        run_searches(judge, chosen[SEARCH], results, budget, output / "archive")
        if chosen[AUTOTUNED]:
            run_max_autotune(judge, chosen[AUTOTUNED], results)
    print(f"\nSpeed over {baseline} in a CUDA graph, of the correct answers, on {judge.gpu or 'no GPU'}")
    print(*table(results.rows, chosen), writing_times(results.rows[FIRST].values()), sep="\n")


if __name__ == "__main__":
    run_main(lambda: typer.run(main))
