"""Makes one self-contained file from a definition and all that it uses, without running any of it."""

import ast
import functools
from dataclasses import dataclass
from importlib.resources import files

from kernelloop.core.syntax import parse

IMPORTS = (
    {
        "math": "import math",
        "namedtuple": "from collections import namedtuple",
        "accumulate": "from itertools import accumulate",
        "pairwise": "from itertools import pairwise",
        "NamedTuple": "from typing import NamedTuple",
    },
    {
        "torch": "import torch",
        "F": "import torch.nn.functional as F",
        "triton": "import triton",
        "tl": "import triton.language as tl",
        "nn": "from torch import nn",
    },
)


@dataclass(frozen=True)
class Piece:
    """A top-level function, class or constant."""

    text: str
    arguments: tuple[str, ...]
    """Those of the function, or of the class's constructor."""
    uses: tuple[str, ...]


@functools.cache
def library(package: str) -> dict[str, Piece]:
    """The pieces in a package of source text. Its files share one namespace."""
    pieces: dict[str, Piece] = {}
    for file in files(package).iterdir():
        source = file.read_text("utf-8") if file.name.endswith(".py") else ""
        lines, body = source.replace("  # fmt: skip", "").split("\n"), parse(source).body
        imported = {alias.asname or alias.name for node in body for alias in getattr(node, "names", ())}
        defined = {name: node for node in body if (name := _name(node))}
        for name, node in defined.items():
            if name in pieces:
                raise ValueError(f"{package} defines {name} twice")
            start = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
            mentioned = dict.fromkeys(part.id for part in ast.walk(node) if isinstance(part, ast.Name))
            uses = tuple(other for other in mentioned if other != name and (other in imported or other in defined))
            pieces[name] = Piece("\n".join(lines[start - 1 : node.end_lineno]), _arguments(node), uses)
    return pieces


def assemble(package: str, *names: str) -> str:
    """The imports, and then the pieces, each after those that it uses."""
    pieces = library(package)
    needed: dict[str, None] = {}

    def visit(name: str) -> None:
        for other in pieces[name].uses if name in pieces and name not in needed else ():
            visit(other)
        needed[name] = None

    for name in names:
        visit(name)
    groups = ("\n".join(line for name, line in group.items() if name in needed) for group in IMPORTS)
    texts = (pieces[name].text for name in needed if name in pieces)
    return "\n\n\n".join(["\n\n".join(filter(None, groups)), *texts]) + "\n"


def _name(node: ast.stmt) -> str | None:
    return ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else getattr(node, "name", None)


def _arguments(node: ast.stmt) -> tuple[str, ...]:
    if isinstance(node, ast.ClassDef):
        return next((_arguments(part)[1:] for part in node.body if _name(part) == "__init__"), ())
    return tuple(argument.arg for argument in node.args.args) if isinstance(node, ast.FunctionDef) else ()
