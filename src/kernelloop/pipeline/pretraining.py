"""A recipe's pre-training stage. The judge rules on a sample of the stream before any of it is trained on."""

import json
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from kernelloop.core.errors import JudgeOutage, UserError
from kernelloop.core.files import write_atomic
from kernelloop.core.journal import Journal
from kernelloop.core.progress import say, track
from kernelloop.data.stream import PairStream, StreamPair
from kernelloop.eval.saved import judge_once
from kernelloop.pipeline.recipe import Recipe
from kernelloop.sandbox import Judge, Status
from kernelloop.sft.pretrain import pretrain
from kernelloop.sft.samples import TrainingPair, read_samples
from kernelloop.training.output import STREAM

PASS_RATE = 0.99
LISTED_FAILURES = 20


def run_pretraining(recipe: Recipe, curated_pairs: Path, judge: Judge, folder: Path) -> None:
    config = recipe.pretrain
    assert config
    stream = PairStream.beside(recipe.curate, recipe.stream_config(), curated_pairs.parent, judge)
    sample = [*track(islice(stream.block(0), config.judged_sample), "Drawing a sample", config.judged_sample)]
    judge_sample(sample, judge, folder)
    examples = [*read_samples(curated_pairs), *(TrainingPair(pair.prompt, pair.reply) for pair in sample)]
    pretrain(config, recipe.model, stream, examples, folder, recipe.judge.device)


def judge_sample(sample: Sequence[StreamPair], judge: Judge, folder: Path) -> None:
    """Write the stream's label, and refuse a stream that fails. A task that the judge refuses does not count."""
    with Journal(folder / "sample_verdicts.jsonl") as journal:
        verdicts = judge_once(journal, judge, [(pair.task, pair.answer) for pair in sample])
    statuses = Counter(verdict.status for verdict in verdicts)
    if statuses[Status.JUDGE_ERROR]:
        raise JudgeOutage(f"the judge failed on {statuses[Status.JUDGE_ERROR]:,} pairs of the sample: run it again")
    passed, judged = statuses[Status.CORRECT], len(sample) - statuses[Status.BAD_TASK]
    failures = [
        {"status": verdict.status, "message": verdict.message, "task": pair.task.source, "answer": pair.answer}
        for pair, verdict in zip(sample, verdicts, strict=True)
        if not verdict.correct
    ]
    label = {
        "version": 1,
        "origin": "rule-generated",
        "judged": False,
        "sample": {"pairs": judged, "correct": passed, "statuses": statuses, "gpu": judge.gpu},
        "failures": failures[:LISTED_FAILURES],
    }
    write_atomic(folder / STREAM, json.dumps(label, indent=2) + "\n")
    found = f"{passed:,} of {judged:,} pairs sampled from the stream are correct"
    if not passed or passed < PASS_RATE * judged:
        counts = ", ".join(f"{count:,} {status}" for status, count in statuses.most_common())
        hint = "tasks of this size need a GPU" if statuses[Status.UNCHECKED] else "narrow pretrain.draw"
        raise UserError(
            f"only {found} ({counts}), and pre-training needs {PASS_RATE:.0%}: {hint}; see {folder / STREAM}"
        )
    say(found)
