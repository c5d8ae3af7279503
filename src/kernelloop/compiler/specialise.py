"""Resolves what a piece of source text asks about an architecture, so that only the code that applies is printed.

The text stays valid, lintable Python. It names the architecture `ARCH`, in these ways:

    if ARCH.gated:                       only the branch that applies is left; so too for `elif`, and `a if ... else b`
    if ARCH.gated and item > 0:          the test loses its first operand, or is decided by it; so too for `or`
    CAP = ARCH.score_cap                 the value is written out
    def f(x, bias: ARCH.qkv_bias):       a parameter that is there only if this holds
    f(x, b if ARCH.qkv_bias else ...)    and its argument
"""

import ast
import json
import re
from typing import Any

from kernelloop.core.syntax import parse

ARCH: Any = None
"""For the text to import. It never has a value."""
INDENT = "    "


class Code(str):
    """An expression that is printed as it is."""


def specialise(text: str, arch: object) -> str:
    """`text` with no mention of `ARCH` left. Its comments and layout are kept."""
    while "ARCH" in text:
        edits = (_edit(node, text, arch) for node in ast.walk(parse(text)))
        edited = next((found for found in edits if found is not None), None)
        if edited is None:
            break
        text = edited
    return re.sub(r"\n{3,}", "\n\n", text)


def _edit(node: ast.AST, text: str, arch: object) -> str | None:
    """The text with this node resolved, if it is one that asks about the architecture."""
    match node:
        case ast.If(test=test) if _is_static(test):
            return _choose_branch(node, text, bool(_value(test, arch)))
        case ast.If(test=ast.BoolOp(op=operator, values=[first, second, *_])) if _is_static(first):
            holds = bool(_value(first, arch))
            if holds == isinstance(operator, ast.Or):
                return _choose_branch(node, text, holds)
            return text[: _span(first, text)[0]] + text[_span(second, text)[0] :]
        case ast.IfExp(test=test) if _is_static(test):
            chosen = node.body if _value(test, arch) else node.orelse
            if isinstance(chosen, ast.Constant) and chosen.value is ...:
                return _drop(node, text)
            return _put(node, text, text[slice(*_span(chosen, text))])
        case ast.arg(annotation=ast.expr() as condition) if _is_static(condition):
            return _put(node, text, node.arg) if _value(condition, arch) else _drop(node, text)
        case ast.Attribute() if _is_static(node):
            value = _value(node, arch)
            if isinstance(value, Code):
                return _put(node, text, value)
            return _put(node, text, json.dumps(value) if isinstance(value, str) else repr(value))
    return None


def _is_static(node: ast.expr) -> bool:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)} == {"ARCH"}


def _value(node: ast.expr, arch: object) -> Any:
    return eval(compile(ast.Expression(node), "<piece>", "eval"), {"ARCH": arch})


def _span(node: ast.expr | ast.arg, text: str) -> tuple[int, int]:
    """Offsets into the text, which is ASCII."""
    lines = text.splitlines(keepends=True)
    start, end = (sum(map(len, lines[: (line or 1) - 1])) for line in (node.lineno, node.end_lineno))
    return start + node.col_offset, end + (node.end_col_offset or 0)


def _put(node: ast.expr | ast.arg, text: str, new: str) -> str:
    start, end = _span(node, text)
    return text[:start] + new + text[end:]


def _drop(node: ast.expr | ast.arg, text: str) -> str:
    """Without one element of a list of them, which is not the first, and without the comma before it."""
    start, end = _span(node, text)
    return text[: text.rindex(",", 0, start)] + text[end:]


def _choose_branch(node: ast.If, text: str, holds: bool) -> str:
    lines = text.split("\n")
    header, margin = node.lineno - 1, " " * node.col_offset
    body, rest = lines[header + 1 : node.body[-1].end_lineno], lines[node.body[-1].end_lineno : node.end_lineno]
    if lines[header].lstrip().startswith("elif"):
        kept = [f"{margin}else:", *body] if holds else rest
    elif not holds and rest and rest[0].lstrip().startswith("elif"):
        kept = [margin + rest[0].lstrip().removeprefix("el"), *rest[1:]]
    else:
        kept = [line.removeprefix(INDENT) for line in (body if holds else rest[1:])]
    return "\n".join([*lines[:header], *kept, *lines[node.end_lineno :]])
