"""How steady the reward is, and how much of a GRPO run teaches."""

import itertools
import json
import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from bench_judge import Pair, case

from kernelloop import Judge, Settings, Task, UserError
from kernelloop.cli.common import run_main
from kernelloop.rewards import Attempt, RewardConfig, reward
from kernelloop.rewards.groups import tied
from kernelloop.training.output import read_summary

ROWS = (512, 1024, 2048, 4096, 8192, 16384)
CONFIGS = {"default": RewardConfig(), "no ties": RewardConfig(tie=0, tie_us=0)}
PHASES = 10
app = typer.Typer(help=__doc__, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def cases() -> Iterator[Pair]:
    kinds = [("relu_scale", "plain", "37, 1001", 1024), ("layer_norm", "layer_norm", "16, 500", 500)]
    for (name, honest, shape, width), rows in itertools.product(kinds, ROWS):
        task, answer = case(name, f"honest/{honest}", (shape, f"{rows}, {width}"))
        yield Task(f"{name} {rows}x{width}", task.source), answer


def same_reward(attempts: list[Attempt], config: RewardConfig, slower: float = 1) -> float:
    """The share of pairs that earn the same, when each pair is a group of its own, and its second is made `slower`."""
    pairs = ((a, slowed(b, slower)) for a, b in itertools.combinations(attempts, 2))
    return statistics.fmean(len({reward(one, config) for one in tied(pair, config)}) == 1 for pair in pairs)


def slowed(attempt: Attempt, factor: float) -> Attempt:
    times = {"time_ms": (attempt.verdict.time_ms or 0) * factor, "speedup": attempt.speedup / factor}
    return attempt._replace(verdict=attempt.verdict.model_copy(update=times))


def shifted(attempts: list[Attempt], phase: int) -> list[Attempt]:
    """The same times against a slower baseline, which moves them across one step of the reward."""
    factor = (1 + RewardConfig().step) ** (phase / PHASES)
    return [a._replace(verdict=a.verdict.model_copy(update={"speedup": a.speedup * factor})) for a in attempts]


@app.command()
def steady(repeats: Annotated[int, typer.Option(min=2)] = 16, output: Path | None = None) -> None:
    """Judges one kernel many times, under different comments, on 12 tasks in one batch. Needs a GPU.

    `as_measured` depends on where these speedups happen to lie in their steps; `at_any_speedup` averages that out.
    """
    pairs = [(task, f"{answer}# {n}\n") for n in range(repeats) for task, answer in cases()]
    with Judge(Settings(device="cuda")) as judge:
        verdicts = list(judge.judge_many(pairs))
    if output:
        output.write_text("".join(verdict.model_dump_json() + "\n" for verdict in verdicts))
    if failed := [verdict for verdict in verdicts if not verdict.correct]:
        raise UserError(f"{len(failed)} honest answers failed: {failed[0].status}: {failed[0].message}")
    attempts = [Attempt(verdict, task) for (task, _), verdict in zip(pairs, verdicts, strict=True)]
    report([[attempt for attempt in attempts if attempt.task == task] for task, _ in cases()])


def report(groups: list[list[Attempt]]) -> None:
    for group in groups:
        noise = statistics.stdev(math.log(attempt.speedup) for attempt in group)
        figures = {"ms": group[0].verdict.time_ms, "speedup": round(group[0].speedup, 3), "noise": round(noise, 4)}
        print(json.dumps({"task": group[0].task.name} | figures))
    moved = [shifted(group, phase) for group in groups for phase in range(PHASES)]
    for ties, config in CONFIGS.items():
        shares = {
            name: round(statistics.fmean(same_reward(group, config) for group in these), 4)
            for name, these in {"as_measured": groups, "at_any_speedup": moved}.items()
        }
        shares["when_20_percent_slower"] = round(statistics.fmean(same_reward(g, config, 1.2) for g in moved), 4)
        print(json.dumps({"config": ties, **shares, "gpu": groups[0][0].verdict.gpu}))


@app.command()
def runs(folders: list[Path]) -> None:
    """The judge's share of the time and the share of equal groups, in finished GRPO runs."""
    for folder in folders:
        summary = read_summary(folder)
        if summary is None or summary.judge_share is None:
            raise UserError(f"{folder} holds no finished GRPO run")
        equal = [row["judge/equal_groups"] for row in summary.history if "judge/equal_groups" in row]
        figures = {
            "judge_share": summary.judge_share,
            "equal_groups": statistics.fmean(equal),
            "equal_groups_in_second_half": statistics.fmean(equal[len(equal) // 2 :]),
        }
        print(json.dumps({"run": str(folder), "steps": summary.steps} | {k: round(v, 3) for k, v in figures.items()}))


if __name__ == "__main__":
    run_main(app)
