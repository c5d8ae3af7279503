"""Puts tasks to models, and their answers to the judge."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from kernelloop.core.errors import UserError
from kernelloop.core.files import write_atomic
from kernelloop.core.journal import Journal
from kernelloop.core.progress import track
from kernelloop.data.records import write_run_tasks
from kernelloop.eval.answers import Answers
from kernelloop.eval.facets import facets
from kernelloop.eval.kernelbench import write_results
from kernelloop.eval.looping import find_looped
from kernelloop.eval.saved import generate_once, judge_once
from kernelloop.eval.seeding import with_seeded_weights
from kernelloop.eval.turns import Conversation, check_turns, converse
from kernelloop.eval.types import Evaluation, Sample, Turn, deciding_turn
from kernelloop.graph.canonical import PromptStyle
from kernelloop.policy import Completion, Generator, Messages, ModelSpec, Sampling, extract, open_model
from kernelloop.policy.feedback import noting_cut_off
from kernelloop.policy.prompt import Language, prompt_for, style_of
from kernelloop.sandbox import Judge, Status, Trace, Verdict
from kernelloop.sandbox.types import MAX_MESSAGE
from kernelloop.tasks import Task
from kernelloop.tasks.suite import check_names

MAX_SAMPLES = 1_000_000

Draft = dict[str, Any]
"""Fields of a `Sample`. One with an `answer` waits for the judge; any other already has its `verdict`."""


def evaluate(
    tasks: Sequence[Task],
    models: Mapping[str, str | Path | ModelSpec | Generator | Answers],
    judge: Judge,
    output: str | Path,
    *,
    sampling: Sampling | None = None,
    suite: str = "tasks",
    language: Language = "triton",
    turns: int = 1,
    prompt_style: PromptStyle | None = None,
) -> Evaluation:
    """Score each named model (a folder, a hub name, a `ModelSpec` or a `Generator`) or set of ready answers on `tasks`.

    Writes every prompt, answer and verdict to `output/samples.jsonl`. Called again with the same `output`, it does
    only the work that is not yet saved there. With several `turns`, a model hears the judge's feedback, and a sample
    is scored by its best answer. Each model is asked in the style that it was trained on, or in `prompt_style`.
    """
    output, sampling = Path(output), sampling or Sampling()
    if not tasks or not models:
        raise UserError(f"there are no {'models' if tasks else 'tasks'} to evaluate")
    check_turns(turns)
    if len(tasks) * len(models) * sampling.samples * turns > MAX_SAMPLES:
        raise UserError(f"that would be more than the limit of {MAX_SAMPLES:,} samples in one evaluation")
    check_names(tasks, suite)
    sources = {
        name: model if isinstance(model, Answers) else open_model(model, judge.model_device)
        for name, model in models.items()
    }
    generators = {name: source for name, source in sources.items() if not isinstance(source, Answers)}
    styles = {name: prompt_style or style_of(model) for name, model in generators.items()}
    seeded = tuple(name for name in styles if styles[name] == "graph" and judge.settings.protocol == "kernelbench")
    if seeded and turns > 1:
        raise UserError(f"under the kernelbench protocol, {seeded[0]} gets one turn, since it is shown only graphs")

    with Journal(output / "replies.jsonl") as replies, Journal(output / "verdicts.jsonl") as verdicts:
        traces = dict(zip(tasks, track(judge.trace_many(tasks), "Tracing tasks", len(tasks)), strict=True))
        sorted_by = dict(zip(tasks, map(facets, judge.graph_many(tasks), map(traces.get, tasks)), strict=True))
        prompts = {style: dict(_prompts(traces, judge, language, style)) for style in set(styles.values())}
        # All generation ends before any judging starts: other work on the GPU would spoil the judge's times.
        drafts = {
            name: _ready(tasks, source, judge)
            if isinstance(source, Answers)
            else _generated(replies, name, source, prompts[styles[name]], sampling, judge)
            for name, source in sources.items()
        }
        if seeded:
            _seed_weights(tasks, [drafts[name] for name in seeded], judge)
        # Task by task, so that the judge prepares each reference once for all models.
        waiting = [(task, d) for task in tasks for name in drafts for d in drafts[name][task.name] if "answer" in d]
        judged = judge_once(verdicts, judge, [(task, draft["answer"]) for task, draft in waiting])
        for (_, draft), verdict in zip(waiting, judged, strict=True):
            draft["verdict"] = noting_cut_off(verdict, "reply" in draft and draft["reply"].finish == "length")
        if turns > 1:
            conversations = _conversations(tasks, {name: drafts[name] for name in generators})
            converse(list(conversations), generators, turns, sampling, judge, replies, verdicts)
            for conversation, draft in conversations.items():
                draft |= _concluded(conversation)
        loops = find_looped(verdicts, judge, [(task, draft["answer"], draft["verdict"]) for task, draft in waiting])
        for (_, draft), looped in zip(waiting, loops, strict=True):
            draft["looped"] = looped
        samples = {
            name: [
                Sample(model=name, task=task.name, group=task.group, sample=index, **sorted_by[task], **draft)
                for task in tasks
                for index, draft in enumerate(drafts[name][task.name])
            ]
            for name in drafts
        }
        rows = (json.dumps(sample.model_dump()) + "\n" for group in samples.values() for sample in group)
        write_atomic(output / "samples.jsonl", rows)
        write_run_tasks(output, tasks)
        write_results(output, tasks, samples)
    if not generators:
        return Evaluation(suite, list(tasks), samples, judge.settings, judge.gpu, None)
    return Evaluation(suite, list(tasks), samples, judge.settings, judge.gpu, sampling, turns, seeded)


def _seed_weights(tasks: Sequence[Task], models: Sequence[Mapping[str, list[Draft]]], judge: Judge) -> None:
    for task, graph in zip(tasks, judge.graph_many(tasks), strict=True):
        for draft in (draft for drafts in models for draft in drafts[task.name]):
            if "answer" in draft:
                draft["answer"] = with_seeded_weights(draft["answer"], task, graph)


def _conversations(tasks: Sequence[Task], drafts: Mapping[str, Mapping[str, list[Draft]]]) -> dict[Conversation, Draft]:
    """One for each judged reply, with that as its first turn."""
    found = {}
    for name, task in itertools.product(drafts, tasks):
        for number, draft in enumerate(drafts[name][task.name]):
            if "answer" in draft:
                first = Turn(history=[], reply=draft["reply"], answer=draft["answer"], verdict=draft["verdict"])
                found[Conversation(name, task, number, draft["prompt"], [first])] = draft
    return found


def _concluded(conversation: Conversation) -> Draft:
    best = conversation.turns[index := deciding_turn(conversation.turns)]
    shown = {"prompt": conversation.prompt + best.history, "reply": best.reply, "answer": best.answer}
    return shown | {"verdict": best.verdict, "turn": index, "turns": conversation.turns}


def _prompts(
    traces: Mapping[Task, Trace | None], judge: Judge, language: Language, style: PromptStyle
) -> Iterator[tuple[str, Messages | Verdict]]:
    """Each task's prompt, or the verdict that says why it has none."""
    for task, trace in traces.items():
        if trace is None and not (admission := judge.admit(task)).admitted:
            status = Status.JUDGE_ERROR if admission.judge_failed else Status.BAD_TASK
            yield task.name, _verdict(judge, status, f"{task.name}: {admission.reason}")
        else:
            traced = trace or judge.trace(task)  # It was admitted, so the first failure was the judge's.
            yield task.name, prompt_for(task, traced, judge, language, style)


def _ready(tasks: Sequence[Task], answers: Answers, judge: Judge) -> dict[str, list[Draft]]:
    def missing(task: Task) -> Draft:
        reason = answers.declined.get(task.name, "")
        message = f"the writer declines it: {reason}" if reason else "no answer was given for this task"
        return {"verdict": _verdict(judge, Status.NO_CODE, message), "declined": reason}

    return {
        task.name: [{"file": file, "answer": code} for file, code in answers.by_task.get(task.name, {}).items()]
        or [missing(task)]
        for task in tasks
    }


def _generated(
    journal: Journal,
    name: str,
    model: Generator,
    prompts: Mapping[str, Messages | Verdict],
    sampling: Sampling,
    judge: Judge,
) -> dict[str, list[Draft]]:
    numbers = range(sampling.samples)
    asked = {(task, n): prompt for task, prompt in prompts.items() if isinstance(prompt, list) for n in numbers}
    replies = generate_once(journal, name, model, asked, sampling)
    return {
        task: [
            _read(prompt, replies[task, n], judge) if isinstance(prompt, list) else {"verdict": prompt} for n in numbers
        ]
        for task, prompt in prompts.items()
    }


def _read(prompt: Messages, reply: Completion, judge: Judge) -> Draft:
    if reply.finish == "prompt_too_long":
        message = f"the prompt's {reply.prompt_tokens:,} tokens leave no room in the model's context"
        return {"prompt": prompt, "reply": reply, "verdict": _verdict(judge, Status.NO_CODE, message)}
    return {"prompt": prompt, "reply": reply, "answer": extract(reply.text, thinking=reply.thinking).code}


def _verdict(judge: Judge, status: Status, message: str) -> Verdict:
    """For a sample that never reaches the judge."""
    settings = judge.settings
    return Verdict(
        status=status, message=message[:MAX_MESSAGE], engine=settings.engine or "replay", protocol=settings.protocol
    )
