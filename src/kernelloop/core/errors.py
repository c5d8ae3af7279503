"""The error that a user can mend."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError


class UserError(Exception):
    """Bad input or an unfit machine. Commands print it as one line, with no traceback, and exit 2."""


class JudgeOutage(UserError):
    """A judge elsewhere stayed away past `outage_seconds`. It says nothing of any task or answer."""


@contextmanager
def cannot(action: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turn the block's `OSError`, or its error of one of `kinds`, into one line: "cannot ACTION: the reason"."""
    caught = (OSError, *kinds)
    try:
        yield
    except caught as error:
        raise UserError(f"cannot {action}: {getattr(error, 'strerror', None) or first_line(error)}") from None


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]


def explain(error: ValidationError) -> str:
    """Pydantic's first few complaints on one line, each with its key."""
    return explain_all(error.errors(include_url=False)[:3])


def explain_all(problems: Iterable[Mapping[str, Any]]) -> str:
    parts = []
    for problem in problems:
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            parts.append(f"unknown key '{key}'")
        else:
            parts.append(f"{key}: {problem['msg']}" if key else problem["msg"])
    return "; ".join(parts)
