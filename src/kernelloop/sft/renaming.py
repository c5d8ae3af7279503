"""Copies of a pair under other names, so that a small model learns to copy a name and not to recall it.

Only the constructor's parameters and the attributes that it sets are renamed, alike in the task, its trace and the
answer, so a copy means what the judged pair does.
"""

import ast
import keyword
import random
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from torch import nn

from kernelloop.core.syntax import parse
from kernelloop.sft.samples import TrainingPair

SHARE = 0.5
_RESERVED = {*keyword.kwlist, *dir(nn.Module())}
_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
_TRACED_WEIGHT = re.compile(r"(?<![\w.])\w+(?=[.:,)\]])")
_SUFFIXES = ("",) * 10 + ("1", "2", "3", "_1", "_2", "1d", "2d", "3d")


class NameUse(NamedTuple):
    """One place in a text where a name stands."""

    start: int
    name: str
    attribute: bool


def renamed(samples: Sequence[TrainingPair], seed: int) -> Iterator[list[TrainingPair]]:
    """Ever new copies of all the samples. One that cannot be renamed safely is repeated as it is."""
    rng, found = random.Random(seed), [(sample, *_uses(sample)) for sample in samples]
    names = sorted({use.name for _, in_prompt, _ in found for use in in_prompt})
    words = [word for sample in samples[:1000] for word in re.findall("[a-z]+", sample.prompt[-1]["content"])]
    pools = [pool for pool in (names, sorted(set(words)), words) if pool]

    def copy(sample: TrainingPair, in_prompt: list[NameUse], in_reply: list[NameUse]) -> TrainingPair:
        prompt = sample.prompt[-1]["content"]
        taken, new = {*re.findall(r"\w+", f"{prompt} {sample.reply}"), *_RESERVED}, {}
        for name in dict.fromkeys(use.name for use in in_prompt):
            other = "_".join(rng.choices(rng.choice(pools), k=rng.choice((1, 1, 2)))) + rng.choice(_SUFFIXES)
            if rng.random() < SHARE and other not in taken:
                new[name] = other
                taken.add(other)
        last = sample.prompt[-1] | {"content": _replaced(prompt, in_prompt, new)}
        return TrainingPair([*sample.prompt[:-1], last], _replaced(sample.reply, in_reply, new))

    while True:
        yield [copy(*parts) for parts in found]


def _replaced(text: str, uses: list[NameUse], new: dict[str, str]) -> str:
    for start, name, _ in sorted(uses, reverse=True):
        text = text[:start] + new.get(name, name) + text[start + len(name) :]
    return text


def _uses(sample: TrainingPair) -> tuple[list[NameUse], list[NameUse]]:
    """Where the names stand that may change: in the prompt, and in the reply."""
    prompt, reply = sample.prompt[-1]["content"], sample.reply
    task, answer = _BLOCK.search(prompt), _BLOCK.search(reply, max(reply.find("</think>"), 0))
    if len(sample.prompt) > 1 or not task or not answer:
        return [], []
    try:
        in_prompt, in_reply = _in_class(task, "Model"), _in_class(answer, "ModelNew")
    except (SyntaxError, ValueError, RecursionError):
        return [], []
    attributes = {use.name for use in in_prompt if use.attribute}
    traced = _TRACED_WEIGHT.finditer(prompt, task.end())
    in_prompt += [NameUse(word.start(), word[0], True) for word in traced if word[0] in attributes]
    # A name in quotes may be looked up, and an attribute that one side only reads comes from elsewhere.
    fixed = _RESERVED | set(re.findall(r"""["'](\w+)["']""", task[1] + answer[1]))
    for block, uses in (task, in_prompt), (answer, in_reply):
        fixed |= {use.name for use in uses if use.attribute} - set(re.findall(r"self\.(\w+) = ", block[1]))
    return [use for use in in_prompt if use.name not in fixed], [use for use in in_reply if use.name not in fixed]


def _in_class(block: re.Match[str], name: str) -> list[NameUse]:
    code = block[1]
    model = next((node for node in parse(code).body if isinstance(node, ast.ClassDef) and node.name == name), None)
    if not code.isascii() or not model or [*map(ast.unparse, model.bases)] != ["nn.Module"]:
        raise ValueError("no plain module")
    lines = [0, *accumulate((len(line) + 1 for line in code.split("\n")), initial=block.start(1))]
    uses = [
        NameUse(lines[node.end_lineno or 0] + (node.end_col_offset or 0) - len(node.attr), node.attr, True)
        for node in ast.walk(model)
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self"
    ]
    for init in (node for node in model.body if isinstance(node, ast.FunctionDef) and node.name == "__init__"):
        parameters = {argument.arg for argument in init.args.args[1:]}
        for node in (*init.args.args, *(node for statement in init.body for node in ast.walk(statement))):
            word = node.id if isinstance(node, ast.Name) else node.arg if isinstance(node, ast.arg) else ""
            if isinstance(node, ast.Name | ast.arg) and word in parameters:
                uses.append(NameUse(lines[node.lineno] + node.col_offset, word, False))
    return uses
