"""Saying why a Triton kernel could not be compiled or launched."""

import linecache
from pathlib import Path

from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.runtime.errors import OutOfResources, PTXASError, TritonError

from kernelloop.sandbox.record.source import at_line, current_line, describe
from kernelloop.sandbox.types import Refusal, Status

SKIPPED_BY_AUTOTUNE = (OutOfResources, CompileTimeAssertionFailure, PTXASError)


def launch_failure(error: BaseException) -> Refusal:
    """For a compile error, the answer's line and the compiler's innermost words."""
    if not isinstance(error, CompilationError):
        compiling = isinstance(error, TritonError) or "PassManager" in str(error)
        where = "" if describe(error).startswith("line ") else at_line(current_line())
        return Refusal(Status.COMPILE_ERROR if compiling else Status.RUNTIME_ERROR, where + describe(error))
    source = "".join(linecache.getlines(str(Path.cwd() / "answer.py")))
    where, words = "", ""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, CompilationError) and isinstance(cause.node, str):
            # For an illegal name, Triton puts its message where the source belongs.
            where = at_line(current_line())
            words = f"{cause.src}: Triton takes only ASCII letters, digits and underscores in a kernel's name"
        elif isinstance(cause, CompilationError):
            words = cause.error_message or words
            header = (cause.src or "\n").splitlines()[0]
            if header and header in source and hasattr(cause.node, "lineno"):
                where = at_line(source[: source.index(header)].count("\n") + cause.node.lineno)
        else:
            words = f"{type(cause).__name__}: {cause}"
        cause = cause.__cause__
    return Refusal(Status.COMPILE_ERROR, f"{where}{words or type(error).__name__}")
