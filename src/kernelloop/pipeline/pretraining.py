"""A recipe's pre-training and mid-training. The judge rules on a sample of a stream before any of it is trained on."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from kernelloop.core.errors import JudgeOutage, UserError
from kernelloop.core.files import read_text, write_atomic
from kernelloop.core.journal import Journal
from kernelloop.core.progress import say, track
from kernelloop.data.stream import PairStream, StreamPair
from kernelloop.eval.saved import judge_once
from kernelloop.pipeline.recipe import Recipe
from kernelloop.sandbox import Judge, Status
from kernelloop.sft.ahead import StoredStream
from kernelloop.sft.pretrain import PretrainConfig, pretrain
from kernelloop.sft.samples import read_samples
from kernelloop.training.config import Scratch
from kernelloop.training.output import STREAM, STREAM_STAGES, has_progress, reached

PASS_RATE = 0.99
LISTED_FAILURES = 20
EXAMPLES = "examples.jsonl"


def run_pretraining(recipe: Recipe, stage: str, model: str | Scratch, data: Path, judge: Judge, folder: Path) -> None:
    stream, examples = prepare_stream(recipe, stage, data, judge, folder), read_samples(folder / EXAMPLES)
    pretrain(recipe.streams[stage], model, stream, examples, folder, recipe.judge.device, STREAM_STAGES[stage])


def prepare_stream(recipe: Recipe, stage: str, data: Path, judge: Judge, folder: Path) -> PairStream:
    """Judge the stream's sample and save the tokenizer's examples, unless that has been done for this very stream."""
    config, stream = recipe.streams[stage], PairStream.beside(recipe.curate, recipe.stream_config(stage), data, judge)
    count = max(config.examples or 0, config.judged_sample)
    made_from = (stream.origin, config.judged_sample, count, config.allow_unchecked)
    key = hashlib.sha256(repr(made_from).encode()).hexdigest()[:16]
    if (folder / EXAMPLES).exists() and (has_progress(folder) or _passed_as(folder) == key):
        return stream
    (folder / EXAMPLES).unlink(missing_ok=True)
    pairs = [*track(islice(stream.block(0), count), "Drawing a sample", count)]
    judge_sample(pairs[: config.judged_sample], judge, folder, key, config.allow_unchecked)
    rows = ({"version": 1, "prompt": pair.prompt, "completion": pair.reply} for pair in pairs)
    write_atomic(folder / EXAMPLES, (json.dumps(row) + "\n" for row in rows))
    return stream


def draw_ahead(config: PretrainConfig, stream: PairStream, folder: Path) -> None:
    """Store the `ahead` share of every block that the stage has yet to train on."""
    if pairs := round(config.ahead * config.pairs_a_block):
        StoredStream(stream, folder).draw_ahead(config.blocks_after(reached(folder).step), pairs)


def _passed_as(folder: Path) -> str | None:
    with suppress(UserError, ValueError, LookupError, TypeError):
        return str(json.loads(read_text(folder / STREAM))["key"])
    return None


def judge_sample(
    sample: Sequence[StreamPair], judge: Judge, folder: Path, key: str = "", allow_unchecked: bool = False
) -> None:
    """Write the stream's label, and refuse a stream that fails.

    A task that the judge refuses does not count. Nor, with `allow_unchecked`, does an answer that it can only compile.
    """
    with Journal(folder / "sample_verdicts.jsonl") as journal:
        verdicts = judge_once(journal, judge, [(pair.task, pair.answer) for pair in sample])
    statuses = Counter(verdict.status for verdict in verdicts)
    if statuses[Status.JUDGE_ERROR]:
        raise JudgeOutage(f"the judge failed on {statuses[Status.JUDGE_ERROR]:,} pairs of the sample: run it again")
    unchecked = statuses[Status.UNCHECKED] if allow_unchecked else 0
    passed, judged = statuses[Status.CORRECT], len(sample) - statuses[Status.BAD_TASK] - unchecked
    failures = [
        {"status": verdict.status, "message": verdict.message, "task": pair.task.source, "answer": pair.answer}
        for pair, verdict in zip(sample, verdicts, strict=True)
        if not verdict.correct and not (unchecked and verdict.status is Status.UNCHECKED)
    ]
    label = {
        "version": 1,
        "origin": "rule-generated",
        "judged": False,
        "key": key,
        "sample": {"pairs": judged, "correct": passed, "statuses": statuses, "gpu": judge.gpu},
        "failures": sorted(failures, key=lambda row: row["status"] is Status.BAD_TASK)[:LISTED_FAILURES],
    }
    write_atomic(folder / STREAM, json.dumps(label, indent=2) + "\n")
    found = f"{passed:,} of {judged:,} pairs sampled from the stream are correct"
    if not passed or passed < PASS_RATE * judged:
        counts = ", ".join(f"{count:,} {status}" for status, count in statuses.most_common())
        too_large = statuses[Status.UNCHECKED] and not (unchecked and judged)
        hint = "tasks of this size need a GPU" if too_large else "narrow the stage's draw"
        raise UserError(f"only {found} ({counts}), and a stream needs {PASS_RATE:.0%}: {hint}; see {folder / STREAM}")
    say(found + (f"; {unchecked:,} more compile, and are too large to run here" if unchecked else ""))
