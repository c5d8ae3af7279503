"""The judge's speed, steadiness and leaks. `python scripts/bench_judge.py --help` lists the parts."""

import contextlib
import itertools
import json
import os
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelloop import Judge, Settings, Task, Verdict
from kernelloop.cli.common import run_main
from kernelloop.compiler import NoRule
from kernelloop.compiler.chains.writer import Writer
from kernelloop.core.files import read_jsonl, write_atomic
from kernelloop.core.journal import Journal
from kernelloop.policy import SHIPPED, Sampling, extract, open_model
from kernelloop.policy.prompt import prompt_for, style_of
from kernelloop.sandbox.process.supervisor import descendants
from kernelloop.tasks.suite import load_suite

VERDICTS = Path(__file__).parents[1] / "tests" / "verdicts"
SERIAL = itertools.count(1)
Pair = tuple[Task, str]
Workers = Annotated[int, typer.Option(help="Workers for each GPU.")]
WORKERS = Settings().workers_per_gpu
app = typer.Typer(help=__doc__, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def case(task: str, answer: str, *changes: tuple[str, str]) -> Pair:
    text = (VERDICTS / "tasks" / f"{task}.py").read_text()
    for old, new in changes:
        text = text.replace(old, new)
    return Task(task, text), (VERDICTS / f"{answer}.py").read_text()


POINTWISE = case("relu_scale", "honest/plain", ("37, 1001", "4096, 1024"))
LAYER_NORM = case("layer_norm", "honest/layer_norm", ("16, 500", "8192, 500"))
PROBES = {  # Each takes more than 20 us on an H100.
    "pointwise": case("relu_scale", "honest/plain", ("37, 1001", "4096, 2560")),
    "LayerNorm": case("layer_norm", "honest/layer_norm", ("16, 500", "16384, 500")),
}
ILLEGAL = POINTWISE[0], (VERDICTS / "broken/far_out_of_bounds.py").read_text()


def distinct(pair: Pair) -> Pair:
    """The same answer with a constant of its own, too small to change the result, so that it compiles anew."""
    head, _, tail = pair[1].rpartition(", mask=mask)")
    return pair[0], f"{head} + {next(SERIAL)}e-30, mask=mask){tail}"


def load(count: int, illegal: float = 0) -> Iterator[Pair]:
    for number in range(count):
        faulty = int((number + 1) * illegal) > int(number * illegal)
        yield distinct(ILLEGAL if faulty else (POINTWISE, LAYER_NORM)[number % 2])


@contextlib.contextmanager
def warm(workers: int, sanitize: bool = False) -> Iterator[Judge]:
    with Judge(Settings(device="cuda", workers_per_gpu=workers, sanitize=sanitize)) as judge:
        list(judge.judge_many(load(8 * len(os.sched_getaffinity(0)))))
        yield judge


def measure(name: str, judge: Judge, pairs: Iterator[Pair] | list[Pair]) -> list[Verdict]:
    start = time.monotonic()
    verdicts = list(judge.judge_many(pairs))
    rate, stages = len(verdicts) / (time.monotonic() - start), defaultdict(list)
    for verdict in verdicts:
        for stage, seconds in verdict.stages.items():
            stages[stage].append(1000 * seconds)
    medians = {stage: round(statistics.median(times), 1) for stage, times in stages.items()}
    report(name, judge, per_second=round(rate, 1), statuses=Counter(v.status for v in verdicts), stage_ms=medians)
    return verdicts


def report(name: str, judge: Judge, **figures: Any) -> None:
    machine = {"gpu": judge.gpu, "cores": judge.settings.jobs, "workers": judge.settings.workers_per_gpu}
    print(json.dumps({"benchmark": name} | figures | machine), flush=True)


@app.command()
def gpu(answers: int = 400, workers: Workers = WORKERS, rate_only: bool = False, sanitize: bool = False) -> None:
    """Verdicts a second, without and with faults; then one answer timed 50 times amid the others."""
    with warm(workers, sanitize) as judge:
        measure("distinct answers", judge, load(answers))
        if rate_only:
            return
        measure("with 5% illegal accesses", judge, load(answers, illegal=0.05))
        for name, probe in PROBES.items():
            pairs = [(probe[0], f"{probe[1]}# {n}") if n % 5 == 0 else pair for n, pair in enumerate(load(250))]
            times = [verdict.time_ms or 0 for verdict in list(judge.judge_many(pairs))[::5]]
            low, *_, high = statistics.quantiles(times, n=20, method="inclusive")
            median = statistics.median(times)
            report(
                f"{name} timed 50 times",
                judge,
                median_us=round(1000 * median, 2),
                p5_to_p95=round((high - low) / median, 4),
            )


def chain_answers(tasks: list[Task], judge: Judge) -> Iterator[dict[str, str]]:
    """Each with the middle one of its fused schedules. The compiler's answers would change whenever it is tuned."""
    for task, graph in zip(tasks, judge.graph_many(tasks), strict=True):
        with contextlib.suppress(NoRule):
            if graph:
                writer = Writer(graph, task.source, library=True)
                fused = [schedule for schedule in writer.schedules() if not schedule.split]
                yield {"task": task.name, "by": "writer", "answer": writer.answer(fused[len(fused) // 2])}


@app.command()
def draft(checkout: Path, output: Path, model: str = SHIPPED) -> None:
    """Save the chain writer's and a model's answers to KernelBench, as rows for `suite`."""
    tasks, author = load_suite(str(checkout)), open_model(model)
    with Judge(Settings(device="cpu")) as judge:
        rows = list(chain_answers(tasks, judge))
        traces = zip(tasks, judge.trace_many(tasks), strict=True)
        prompts = {task.name: prompt_for(task, trace, judge, style=style_of(author)) for task, trace in traces if trace}
    for batch in author.generate(prompts, Sampling(max_new_tokens=1024)):
        for name, reply in batch.items():
            rows.append({"task": name, "by": "model", "answer": extract(reply.text, thinking=reply.thinking).code})
    write_atomic(output, (json.dumps(row) + "\n" for row in sorted(rows, key=lambda row: row["task"]) if row["answer"]))


@app.command()
def suite(checkout: Path, rows: Path, output: Path, sanitize: bool = False, workers: Workers = WORKERS) -> None:
    """Seconds for all of `draft`'s rows, the judge's start included. A second run has seen the tasks before."""
    tasks, given = {task.name: task for task in load_suite(str(checkout))}, [row for _, row in read_jsonl(rows)]
    start, stages, statuses = time.monotonic(), Counter[str](), Counter[str]()
    with (
        Judge(Settings(device="cuda", sanitize=sanitize, workers_per_gpu=workers)) as judge,
        Journal(output) as journal,
    ):
        verdicts = judge.judge_many((tasks[row["task"]], row["answer"]) for row in given)
        for row, verdict in zip(given, verdicts, strict=True):
            journal.append({"task": row["task"], "by": row["by"]} | verdict.model_dump(mode="json"))
            stages.update(verdict.stages)
            statuses[verdict.status] += 1
        summed = {stage: round(seconds, 1) for stage, seconds in stages.items()}
        seconds = round(time.monotonic() - start, 1)
        report("KernelBench", judge, answers=len(given), seconds=seconds, statuses=statuses, stage_seconds=summed)


@app.command()
def soak(answers: int = 5000, workers: Workers = WORKERS) -> None:
    """Memory and descriptors of all the judge's lasting processes, after each fifth of the answers."""
    with warm(workers) as judge:
        for _ in range(5):
            measure("soak", judge, load(answers // 5))
            time.sleep(0.5)
            processes = [Path(f"/proc/{pid}") for pid in (os.getpid(), *descendants(os.getpid()))]
            pages = sum(int((process / "statm").read_text().split()[1]) for process in processes)
            descriptors = sum(len(list((process / "fd").iterdir())) for process in processes)
            report("in use", judge, resident_mb=pages * os.sysconf("SC_PAGE_SIZE") >> 20, descriptors=descriptors)


@app.command()
def cpu(rounds: int = 3) -> None:
    """The honest answers of the tests, with no GPU."""
    rows = [json.loads(line) for line in (VERDICTS / "cases.jsonl").read_text().splitlines()]
    honest = [case(Path(row["task"]).stem, row["answer"][:-3]) for row in rows if row["answer"].startswith("honest/")]
    with Judge(Settings(device="cpu")) as judge:
        list(judge.judge_many(honest))
        measure("honest answers", judge, [(task, f"{text}# {n}") for n in range(rounds) for task, text in honest])


if __name__ == "__main__":
    run_main(app)
