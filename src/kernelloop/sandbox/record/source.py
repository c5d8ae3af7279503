"""Running a task's or an answer's source, and saying where it failed. Only jailed processes do this."""

import contextlib
import importlib
import linecache
import random
import re
import sys
import time
import traceback
import types
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from kernelloop.sandbox.types import Refusal, Status

SLOW_IMPORT = re.compile(
    r"^[ \t]*(?:from|import) +((?:transformers|peft|torch\._inductor|torch\._dynamo)(?:\.(?!__)\w+)*)\b"
    r"(?: +import +(\([^()]*|.*))?",
    re.MULTILINE,
)
IMPORT_SECONDS = 30


def import_libraries(source: str) -> None:
    """Import the slow libraries that `source` names, without running it, so that their time is not the answer's."""
    deadline = time.monotonic() + IMPORT_SECONDS
    for library, names in SLOW_IMPORT.findall(source):
        for name in ["__name__", *re.findall(r"\w+", names)]:
            if time.monotonic() > deadline:
                return
            with contextlib.suppress(Exception, SystemExit):  # The answer will meet the same error.
                getattr(importlib.import_module(library), name)


def load(name: str, source: str) -> types.ModuleType:
    """Run `source` as the module `name`, from a file in the current folder, where Triton can read it."""
    path = Path.cwd() / f"{name}.py"
    if name == "answer" or "triton" in source or "jit" in source:
        path.write_text(source, encoding="utf-8")
    linecache.cache[str(path)] = (len(source), None, [f"{line}\n" for line in source.split("\n")], str(path))
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(path)
    exec(compile(source, path, "exec", dont_inherit=True), module.__dict__)
    return module


def load_answer(source: str) -> type:
    """The answer's `ModelNew`."""
    with blamed(Status.COMPILE_ERROR):
        module = load("answer", source)
    if not isinstance(getattr(module, "ModelNew", None), type):
        raise Refusal(Status.NO_CODE, "the answer does not define a class `ModelNew`")
    return module.ModelNew


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    for generator in torch.cuda.default_generators:
        generator.manual_seed(seed)


@contextlib.contextmanager
def blamed(status: Status, name: str = "answer") -> Iterator[None]:
    """Turn whatever the code of module `name` raises into a refusal."""
    try:
        yield
    except Refusal:
        raise
    except BaseException as error:
        prefix = "" if name == "answer" else "the reference failed: "
        raise Refusal(status, prefix + describe(error, name)) from error


def describe(error: BaseException, name: str = "answer") -> str:
    """The error's own words, after the last line of module `name` that it passed through."""
    if isinstance(error, SyntaxError) and error.lineno:
        return f"{at_line(error.lineno, name)}SyntaxError: {error.msg}"
    lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_globals.get("__name__") == name]
    return f"{at_line(lines[-1], name) if lines else ''}{type(error).__name__}: {error}"


def at_line(number: int, name: str = "answer") -> str:
    text = linecache.getline(str(Path.cwd() / f"{name}.py"), number).strip()
    return f"line {number}, `{text[:160]}`: " if text else ""


def current_line() -> int:
    """The line of the answer that is running."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") != "answer":
        frame = frame.f_back
    return 0 if frame is None else frame.f_lineno
