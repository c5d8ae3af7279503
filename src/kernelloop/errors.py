"""The error that a user can mend."""

from pydantic import ValidationError


class UserError(Exception):
    """Bad input or an unfit machine. Commands print it as one line, with no traceback, and exit 2."""


class JudgeOutage(UserError):
    """A judge elsewhere stayed away past `outage_seconds`. It says nothing of any task or answer."""


def explain(error: ValidationError) -> str:
    """Pydantic's first few complaints on one line, each with its key."""
    parts = []
    for problem in error.errors(include_url=False)[:3]:
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            parts.append(f"unknown key '{key}'")
        else:
            parts.append(f"{key}: {problem['msg']}" if key else problem["msg"])
    return "; ".join(parts)
