"""The parts of a card that come from evaluation reports, and from the decoder's reference answers."""

from collections.abc import Collection, Mapping, Sequence
from statistics import fmean, geometric_mean
from typing import Any

from kernelloop.core.markdown import plain, table
from kernelloop.tasks.decoder.suites import suite, wide

READY = ("writer", "search", "reference")
BASELINES = {"eager": "eager PyTorch", "compile": "`torch.compile`", "max-autotune": "`torch.compile` at max-autotune"}
NEAR = "Near: it may have been trained on these tasks' graphs, though only at made-up shapes."
SEEDED = (
    "That protocol loads no weights, so answers to a graph were judged with a fixed ending that copies them from the "
    "reference's constructor."
)


def looped_sameness() -> str:
    """How much of a looped answer a model can learn by heart."""
    answers = [spec.answer for spec in (*suite(), *wide()) if spec.rung == "looped" and spec.kind != "recurrent"]
    lines = [[line.strip() for line in answer.splitlines() if line.strip()] for answer in answers]
    common = set(lines[0]).intersection(*lines)
    share = fmean(fmean(line in common for line in each) for each in lines)
    return (
        "Its looped answers imitate one kernel, printed for each architecture, which reads its sizes at run time. "
        f"Of the reference answers to the {len(answers)} stacks of layers in `decoder` and `decoder-wide`, "
        f"{len(set(answers))} are distinct, and on average {share:.0%} of an answer's lines stand in them all. "
        "Its answers to decoder tasks take the constructor arguments and weight names of those suites, which it has "
        "learned by the kind of graph: they do not fit the same graph in a module that is written otherwise."
    )


def scores(report: Mapping[str, Any], held_out: Collection[str] | None) -> list[str]:
    """One report, with each part's rows together. `held_out` is None unless the model was trained on decoder tasks."""
    models = report["models"]
    detailed = [name for name in models if name in READY or (name == [*models][-1] and models[name]["correct"])]
    parts: dict[str, list[tuple[Any, ...]]] = {"all": []}
    for name, whole in models.items():
        finer = {**whole.get("groups", {}), **whole.get("difficulties", {})} if name in detailed else {}
        for part, score in {"all": whole, **finer}.items():
            parts.setdefault(part, []).append((name, part, score["tasks"], *_figures(score)))
    notes = [plain(f"{report['protocol']} protocol, {report['policy']} policy, {report['gpu'] or 'no GPU'}") + "."]
    if report["gpu"]:
        notes.append(f"Speedups are of correct answers, over {BASELINES[report.get('baseline', 'eager')]}.")
    if (turns := report.get("turns", 1)) > 1:
        notes.append(f"A model's score is of its best answer in {turns} turns with the judge's feedback.")
    if report.get("seeded"):
        notes.append(SEEDED)
    if "writer" in models:
        notes.append("`writer` is the first choice of the rule-based writer.")
    head = ("model", "part", "tasks", "correct", "best of k", "mean speedup")
    found = [" ".join(notes), table(head, [row for rows in parts.values() for row in rows])]
    for name, whole in models.items():
        if (mended := whole.get("mended")) and mended["failed"]:
            found.append(
                f"In a second turn, {plain(name)} mended {mended['mended']:,} of {mended['failed']:,} failures."
            )
    found += filter(None, map(_decoder_note, models, models.values()))
    if held_out is not None:
        found += _distances(models, held_out)
    return found + _gains(report.get("gains", ()))


def _figures(score: Mapping[str, Any]) -> tuple[str, str, str]:
    most = max(map(int, score.get("pass_at", ())), default=1)
    best = f"{score['pass_at'][str(most)]:.1%} of {most}" if most > 1 else "-"
    return f"{score['correct']:.1%}", best, f"{score['speedup']:.2f}x" if score["speedup"] else "-"


def _decoder_note(name: str, whole: Mapping[str, Any]) -> str:
    said = []
    if (looped := whole.get("looped")) is not None:
        said.append(f"{looped:.0%} of the looped rung is answered with a looped kernel")
    if speedups := [task["over_compile"] for task in whole.get("best", {}).values() if task.get("over_compile")]:
        said.append(f"{len(speedups):,} answers are {geometric_mean(speedups):.2f}x as fast as `torch.compile`")
    return f"{plain(name)}: {', and '.join(said)}." if said else ""


def _distances(models: Mapping[str, Any], held_out: Collection[str]) -> list[str]:
    """Decoder scores apart for the layers and stacks of architectures that training left out."""
    rows, any_far = [], False
    for name, whole in models.items():
        sides: dict[str, list[float]] = {"near": [], "far": []}
        for task in whole.get("best", {}).values():
            if "architecture" in task:
                far = task["architecture"].startswith(tuple(held_out)) and task["rung"] in ("layer", "looped")
                sides["far" if far else "near"].append(task["correct"])
        rows += [(name, side, len(passes), f"{fmean(passes):.1%}") for side, passes in sides.items() if passes]
        any_far |= bool(sides["far"])
    if not any_far:
        return [NEAR] if rows else []
    far_note = (
        f"Far: the layer and looped rungs of {plain(', '.join(held_out))}, whose combinations of features it never saw."
    )
    return [f"{NEAR} {far_note}", table(("model", "distance", "tasks", "correct"), rows)]


def _gains(gains: Sequence[Mapping[str, Any]]) -> list[str]:
    rows = [
        (gain["model"], gain["over"], f"{100 * gain['correct']:+.1f}", gain["timed_tasks"], _ratio(gain))
        for gain in gains
        if gain["speedup"]
    ]
    head = ("model", "over", "correct, in points", "tasks that both solve", "speed on those, with its 95% interval")
    return [table(head, rows)] if rows else []


def _ratio(gain: Mapping[str, Any]) -> str:
    interval = gain["speedup_interval"]
    return f"{gain['speedup']:.3f}x" + (" ({:.3f} to {:.3f})".format(*interval) if interval else "")
