"""A report in a few lines of plain text."""

from collections.abc import Iterator, Mapping
from typing import Any

from kernelloop.core.progress import printable
from kernelloop.eval.metrics import GAPS

MAX_GROUPS = 8
MAX_DECLINED = 10


def summary_lines(report: Mapping[str, Any]) -> list[str]:
    """What a command prints at its end, given what `write_report` returned."""
    return [printable(line) for suite in [report, *report["further"]] for line in _suite(suite)]


def _suite(suite: Mapping[str, Any]) -> Iterator[str]:
    yield f"{suite['suite']}: {suite['protocol']} protocol, {suite['policy']} policy, {suite['gpu'] or 'no GPU'}"
    for name, score in suite["models"].items():
        yield f"  {name}: {_figures(score)}"
        yield "    " + ", ".join(f"{count:,} {status}" for status, count in score["statuses"].items())
        if by_turn := score.get("by_turn"):
            shares = ", ".join(f"{after['correct']:.1%}" for after in by_turn)
            yield f"    the best of {len(by_turn)} turns with the judge's feedback; correct after each: {shares}"
        if (mended := score.get("mended")) and mended["failed"]:
            yield f"    the second turn mended {mended['mended']:,} of {mended['failed']:,} failures"
        if name in suite.get("seeded", ()):
            yield "    its answers were given the weights that the reference's constructor draws"
        if 1 < len(score["groups"]) <= MAX_GROUPS:
            yield from (f"    {group or '(none)'}: {_figures(part)}" for group, part in score["groups"].items())
        for why, tasks in score["gaps"].items():
            yield f"    {len(tasks):,} of {score['tasks']:,} tasks {GAPS[why]}; they stay in every denominator"
        declined = list(score.get("declined", {}).items())
        yield from (f"    declined {task}: {reason[:240]}" for task, reason in declined[:MAX_DECLINED])
        if len(declined) > MAX_DECLINED:
            yield f"    the reasons for {len(declined) - MAX_DECLINED:,} more are in the reports"
    for gain in suite.get("gains", ()):
        if gain["speedup"]:
            interval = " ({:.3f} to {:.3f})".format(*gain["speedup_interval"]) if gain["speedup_interval"] else ""
            both = f"on the {_tasks(gain['timed_tasks'])} that both solve"
            yield f"  {gain['model']} over {gain['over']}: {gain['speedup']:.3f}x{interval} {both}"


def _tasks(count: int) -> str:
    return "1 task" if count == 1 else f"{count:,} tasks"


def _figures(score: Mapping[str, Any]) -> str:
    parts = [f"{score['correct']:.1%} correct on {_tasks(score['tasks'])}"]
    if (k := max(score["pass_at"], key=int)) != "1":
        parts.append(f"pass@{k} {score['pass_at'][k]:.1%}")
    if score["fast"] is not None:
        parts.append(f"fast_1 {score['fast']['1']:.1%}")
    if score["speedup"] is not None:
        parts.append(f"mean speedup {score['speedup']:.2f}x")
    if score.get("looped") is not None:
        parts.append(f"{score['looped']:.1%} of the looped rung looped")
    return ", ".join(parts)
