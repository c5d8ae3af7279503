"""Makes one self-contained file from a definition and all that it uses, without running any of it."""

import ast
import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files
from types import SimpleNamespace

from kernelloop.compiler.specialise import specialise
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
        "gdc_launch_dependents": "from triton.language.extra.cuda import gdc_launch_dependents",
        "gdc_wait": "from triton.language.extra.cuda import gdc_wait",
    },
)


@dataclass(frozen=True)
class Piece:
    """A top-level function, class or constant, as it reads for one architecture."""

    text: str
    arguments: tuple[str, ...]
    """Those of the function, or of the class's constructor."""
    uses: tuple[str, ...]
    """The names that it reads and does not bind itself."""


@functools.cache
def library(package: str) -> dict[str, str]:
    """The text of each definition in a package of source text. Its files share one namespace."""
    texts: dict[str, str] = {}
    for file in files(package).iterdir():
        if not file.name.endswith(".py"):
            continue
        source = file.read_text("ascii")
        lines = [line.removesuffix("  # fmt: skip") for line in source.split("\n")]
        for node in parse(source).body:
            if name := _name(node):
                if name in texts:
                    raise ValueError(f"{package} defines {name} twice")
                start = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
                texts[name] = "\n".join(lines[start - 1 : node.end_lineno])
    return texts


def piece(package: str, name: str, arch: object) -> Piece:
    """One definition, with only the code that applies to `arch`."""
    text = library(package)[name]
    return _piece(text, tuple((asked, getattr(arch, asked)) for asked in re.findall(r"\bARCH\.(\w+)", text)))


def assemble(package: str, names: Mapping[str, str], arch: object) -> str:
    """The imports, and then the pieces, each after those that it uses. `names` gives those wanted their new names."""
    texts: dict[str, str] = {}
    seen: set[str] = set()

    def visit(name: str) -> None:
        if name in seen:
            return
        seen.add(name)
        if name in library(package):
            found = piece(package, name, arch)
            for other in found.uses:
                visit(other)
            before, _, after = found.text.partition(name)
            texts[name] = before + names[name] + after if name in names else found.text

    for name in names:
        visit(name)
    groups = ("\n".join(line for name, line in group.items() if name in seen) for group in IMPORTS)
    return "\n\n\n".join(["\n\n".join(filter(None, groups)), *texts.values()]) + "\n"


@functools.lru_cache(maxsize=4096)
def _piece(text: str, asked: tuple[tuple[str, object], ...]) -> Piece:
    """Keyed by only what the text asks about, so that architectures share the pieces in which they agree."""
    text = specialise(text, SimpleNamespace(**dict(asked)))
    node = parse(text).body[0]
    names = [part for part in ast.walk(node) if isinstance(part, ast.Name)]
    bound = {part.id for part in names if isinstance(part.ctx, ast.Store)}
    bound |= {part.arg for part in ast.walk(node) if isinstance(part, ast.arg)}
    return Piece(text, _arguments(node), tuple(dict.fromkeys(part.id for part in names if part.id not in bound)))


def _name(node: ast.stmt) -> str | None:
    return ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else getattr(node, "name", None)


def _arguments(node: ast.stmt) -> tuple[str, ...]:
    if isinstance(node, ast.ClassDef):
        return next((_arguments(part)[1:] for part in node.body if _name(part) == "__init__"), ())
    return tuple(argument.arg for argument in node.args.args) if isinstance(node, ast.FunctionDef) else ()
