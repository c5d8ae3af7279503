"""Our judge beside KernelBench's own harness, on the same answers.

PAIRS is a file for `kernelloop judge --batch`. The harness runs answers with no jail: use a machine that you can lose.
"""

import json
import multiprocessing
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import typer

from kernelloop import Judge, Settings, Task
from kernelloop.cli.common import run_main
from kernelloop.core.files import read_jsonl, read_text
from kernelloop.core.journal import Journal

app = typer.Typer(help=__doc__, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def read_pairs(path: Path, limit: int | None) -> list[tuple[str, Task, str]]:
    rows = [row for _, row in read_jsonl(path)][:limit]
    return [
        (row["answer"], Task.load(path.parent / row["task"]), read_text(path.parent / row["answer"])) for row in rows
    ]


def print_rate(name: str, count: int, start: float) -> None:
    seconds = time.monotonic() - start
    figures = {"answers": count, "seconds": round(seconds, 1), "per_second": round(count / seconds, 3)}
    print(json.dumps({"benchmark": name} | figures))


@app.command()
def ours(pairs: Path, output: Path, limit: int | None = None, timeout: float = 60) -> None:
    """Under the `mixed` policy, from a cold start: admission and baselines count."""
    rows, start = read_pairs(pairs, limit), time.monotonic()
    with Judge(Settings(device="cuda", policy="mixed", timeout=timeout)) as judge, Journal(output) as journal:
        for (name, _, _), verdict in zip(rows, judge.judge_many(row[1:] for row in rows), strict=True):
            journal.append({"answer": name} | verdict.model_dump(mode="json"))
    print_rate("kernelloop", len(rows), start)


def evaluate(checkout: Path, task: str, answer: str, timed: bool, pipe: Connection) -> None:
    """With the settings of KernelBench's `eval_from_generations.py`."""
    sys.path.insert(0, str(checkout / "src"))
    for name in "dotenv", "litellm", "openai", "requests":  # For its model clients; unused in evaluation.
        sys.modules.setdefault(name, mock.MagicMock())
    import torch
    from kernelbench.eval import eval_kernel_against_ref

    options = {"num_correct_trials": 5, "num_perf_trials": 100, "measure_performance": timed, "backend": "triton"}
    result = eval_kernel_against_ref(task, answer, device=torch.device("cuda", 0), **options)
    details = {key: str(value)[-300:] for key, value in result.metadata.items() if key not in ("hardware", "device")}
    pipe.send({"accepted": result.correctness, "details": details})


@app.command()
def harness(
    pairs: Path, output: Path, checkout: Path, parallel: int = 1, limit: int | None = None, timeout: float = 180
) -> None:
    """A process an answer. With --parallel above 1 nothing is timed, and processes fork with torch loaded."""
    context: Any = multiprocessing.get_context("spawn" if parallel == 1 else "forkserver")
    context.set_forkserver_preload(["torch", "triton"])
    rows, start = read_pairs(pairs, limit), time.monotonic()

    def one(row: tuple[str, Task, str]) -> None:
        began, (near, far) = time.monotonic(), context.Pipe(duplex=False)
        process = context.Process(target=evaluate, args=(checkout, row[1].source, row[2], parallel == 1, far))
        process.start()
        far.close()
        try:
            result = near.recv() if near.poll(timeout) else {"accepted": False, "details": {"failure": "timeout"}}
        except EOFError:
            result = {"accepted": False, "details": {"failure": "the harness crashed"}}
        process.kill()
        process.join()
        journal.append({"answer": row[0], "seconds": round(time.monotonic() - began, 1)} | result)

    with Journal(output) as journal, ThreadPoolExecutor(parallel) as pool:
        list(pool.map(one, rows))
    print_rate(f"KernelBench, {parallel} at a time", len(rows), start)


@app.command()
def compare(our_verdicts: Path, harness_results: Path) -> None:
    """The counts, and each disagreement. A later row for an answer replaces an earlier one."""
    mine, theirs = ({row["answer"]: row for _, row in read_jsonl(path)} for path in (our_verdicts, harness_results))
    counts: Counter[tuple[str, str]] = Counter()
    for name in sorted(mine.keys() & theirs.keys()):
        status, accepted = mine[name]["status"], theirs[name]["accepted"]
        counts["accepts" if accepted else "refuses", status] += 1
        if accepted != (status == "correct"):
            print(json.dumps({"answer": name, "status": status, "message": mine[name]["message"]} | theirs[name]))
    for (side, status), count in sorted(counts.items()):
        print(f"KernelBench {side}, and ours is {status}: {count}")


if __name__ == "__main__":
    run_main(app)
