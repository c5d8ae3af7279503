"""The error that a user can mend."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError

SHOWN = 3


class UserError(Exception):
    """Bad input or an unfit machine. Commands print it as one line, with no traceback, and exit 2."""


class JudgeOutage(UserError):
    """A judge elsewhere stayed away past `outage_seconds`. It says nothing of any task or answer."""


@contextmanager
def cannot(action: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turn the block's `OSError`, or its error of one of `kinds`, into one line: "cannot ACTION: the reason"."""
    caught: tuple[type[Exception], ...] = (OSError, *kinds)
    try:
        yield
    except caught as error:
        raise UserError(f"cannot {action}: {getattr(error, 'strerror', None) or first_line(error)}") from None


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]


def explain(error: ValidationError) -> str:
    """Pydantic's first few complaints on one line, each with its key.

    Unknown keys come first, since a misspelt key is often why another is missing.
    """
    problems = error.errors(include_url=False)
    unknown = [problem for problem in problems if problem["type"] == "extra_forbidden"]
    others = [problem for problem in problems if problem["type"] != "extra_forbidden"]
    shown = [*unknown[:SHOWN], *others[:SHOWN]]
    more = f"; and {len(problems) - len(shown):,} more" if len(shown) < len(problems) else ""
    return explain_all(shown) + more


def explain_all(problems: Iterable[Mapping[str, Any]]) -> str:
    parts = []
    for problem in problems:
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            parts.append(f"unknown key '{key}'")
        else:
            parts.append(f"{key}: {problem['msg']}" if key else problem["msg"])
    return "; ".join(parts)
