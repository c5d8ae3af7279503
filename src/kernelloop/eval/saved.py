"""Replies and verdicts that outlive a kill, each under a key made of all that it depends on."""

import hashlib
import json
from collections.abc import Mapping
from concurrent.futures import as_completed
from typing import Any, TypeVar

from pydantic import ValidationError

from kernelloop.core.errors import UserError, explain
from kernelloop.core.journal import Journal
from kernelloop.core.progress import Progress
from kernelloop.policy import Completion, Generator, Messages, Sampling
from kernelloop.sandbox import Judge, Status, Verdict
from kernelloop.search.disk import judge_identity
from kernelloop.tasks import Task

VERSION = 1
Saved = TypeVar("Saved", Completion, Verdict)


def generate_once(
    journal: Journal,
    name: str,
    model: Generator,
    prompts: Mapping[tuple[str, int], Messages],
    sampling: Sampling,
    turn: int = 0,
) -> dict[tuple[str, int], Completion]:
    """A reply for each task name and sample number, generated unless the journal has it."""
    how = (model.fingerprint, sampling.effective_temperature, sampling.max_new_tokens, sampling.seed)
    places = {_key(how, (*place, turn) if turn else place, prompt): place for place, prompt in prompts.items()}
    replies = _read(journal, places, "reply", Completion)
    waiting = {key: prompts[place] for key, place in places.items() if key not in replies}
    if waiting:
        with Progress(
            f"Generating with {name}" + (f", turn {turn + 1}" if turn else ""), len(places), len(replies)
        ) as progress:
            for batch in model.generate(waiting, sampling):
                journal.append(*(_row(key, places[key][0], reply=reply.model_dump()) for key, reply in batch.items()))
                replies |= batch
                progress.advance(len(batch))
    return {place: replies[key] for key, place in places.items()}


def judge_once(journal: Journal, judge: Judge, pairs: list[tuple[Task, str]]) -> list[Verdict]:
    """A verdict for each task and answer, judged unless the journal has it. Equal pairs share one."""
    how = _key(*judge_identity(judge))
    keys = [_key(how, task.digest, answer) for task, answer in pairs]
    distinct = dict(zip(keys, pairs, strict=True))
    verdicts = _read(journal, distinct, "verdict", Verdict)
    futures = {judge.submit(*pair): key for key, pair in distinct.items() if key not in verdicts}
    if futures:
        correct = sum(verdict.correct for verdict in verdicts.values())
        try:
            with Progress("Judging distinct answers", len(distinct), len(verdicts)) as progress:
                for future in as_completed(futures):
                    key = futures[future]
                    verdict = verdicts[key] = future.result()
                    if verdict.status is not Status.JUDGE_ERROR:  # The next run tries those again.
                        journal.append(_row(key, distinct[key][0].name, verdict=verdict.model_dump(mode="json")))
                    correct += verdict.correct
                    progress.advance(note=f"{correct:,} correct")
        finally:
            for future in futures:
                future.cancel()
    return [verdicts[key] for key in keys]


def _key(*parts: object) -> str:
    return hashlib.sha256(json.dumps([VERSION, *parts], sort_keys=True).encode()).hexdigest()[:32]


def _row(key: str, task: str, **value: Any) -> dict[str, Any]:
    return {"version": VERSION, "key": key, "task": task, **value}


def _read(journal: Journal, wanted: Mapping[str, object], field: str, kind: type[Saved]) -> dict[str, Saved]:
    try:
        return {row["key"]: kind.model_validate(row.get(field)) for row in journal if str(row.get("key")) in wanted}
    except ValidationError as error:
        raise UserError(f"{journal.path} is damaged ({explain(error)}): delete it to start anew") from None
