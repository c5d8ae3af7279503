"""Verdicts a second through `kernelloop serve`, from many clients, against the same judge in-process."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import typer
from bench_judge import Pair, case, distinct, load

from kernelloop import Judge, Settings, UserError, Verdict
from kernelloop.cli.common import DeviceOption, run_main

Judging = Callable[[list[Pair]], list[Verdict]]
SMALL = case("relu_scale", "honest/plain")


@contextlib.contextmanager
def service(device: str, count: int) -> Iterator[tuple[Judging, int]]:
    """Each client has a connection of its own, and sends its next answer when it has the last verdict."""
    line = [sys.executable, "-m", "kernelloop", "serve", "--port", "0", "--device", device, "--json"]
    with subprocess.Popen(line, stdout=subprocess.PIPE) as process, contextlib.ExitStack() as stack:
        stack.callback(process.terminate)
        if not (started := process.stdout and process.stdout.readline()):
            raise UserError("the service did not start")
        clients = [stack.enter_context(Judge(Settings(url=json.loads(started)["url"]))) for _ in range(count)]
        threads = stack.enter_context(ThreadPoolExecutor(count))

        def judging(pairs: list[Pair]) -> list[Verdict]:
            left = iter(pairs)
            shares = threads.map(lambda client: [client.judge(*pair) for pair in left], clients)
            return [verdict for share in shares for verdict in share]

        yield judging, process.pid


def cpu_seconds(pids: list[int]) -> float:
    """Of these processes themselves, without the jailed ones."""
    fields = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids)
    return sum(int(field[11]) + int(field[12]) for field in fields) / os.sysconf("SC_CLK_TCK")


def main(
    device: DeviceOption = None,
    clients: Annotated[int, typer.Option(min=1)] = 64,
    answers: Annotated[
        int | None, typer.Option(help="A round, for each side.", show_default="400, or 64 on CPU")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="The two sides take turns, so that drift hits both.")] = 2,
) -> None:
    with Judge(Settings(device=device)) as judge, service(str(judge.settings.device), clients) as (served, pid):

        def fresh(count: int) -> list[Pair]:
            return list(load(count)) if judge.gpu else [distinct(SMALL) for _ in range(count)]

        sides: dict[str, tuple[Judging, list[int]]] = {
            "in_process": (lambda pairs: list(judge.judge_many(pairs)), [os.getpid()]),
            "service": (served, [os.getpid(), pid]),
        }
        for judging, _ in sides.values():
            judging(fresh(8 * (judge.settings.jobs or 1)))
        count, seconds, cpu = answers or (400 if judge.gpu else 64), Counter[str](), Counter[str]()
        statuses = {name: Counter[str]() for name in sides}
        for _ in range(rounds):
            for name, (judging, pids) in sides.items():
                pairs, start, used = fresh(count), time.monotonic(), cpu_seconds(pids)
                statuses[name].update(verdict.status for verdict in judging(pairs))
                seconds[name] += time.monotonic() - start
                cpu[name] += cpu_seconds(pids) - used
        total = count * rounds
        figures = {
            "per_second": {name: round(total / seconds[name], 2) for name in sides},
            "service_share": round(seconds["in_process"] / seconds["service"], 3),
            "own_cpu_ms_an_answer": {name: round(1000 * cpu[name] / total, 1) for name in sides},
        }
        machine = {"clients": clients, "gpu": judge.gpu, "cores": judge.settings.jobs}
        print(json.dumps({"benchmark": "service", **figures, "statuses": statuses, **machine}))


if __name__ == "__main__":
    run_main(lambda: typer.run(main))
