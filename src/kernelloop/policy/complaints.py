"""What a server's refusal of a request means. Each server words it in its own way."""

import contextlib
import json
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

SMALLEST_CAP = 512
"""A smaller number in a complaint about the token limit is a range's lower end, or a status code."""
_CONTEXT = re.compile(r"context[ _](length|size|window)|max(imum)?[ _]model[ _]len|prompt is too long", re.IGNORECASE)
_LIMIT = re.compile(r"max_?(completion_|output_?|new_)?tokens", re.IGNORECASE)
_TOO_HIGH = re.compile(r"too (large|big|high)|range|at most|maximum|(less|greater) than|exceed|[<>]", re.IGNORECASE)
_NUMBER = re.compile(r"(?<![\w.-])(\d{1,3}(?:,\d{3})+|\d{1,9})(?![\w-])")


def overflows_context(complaint: str) -> bool:
    """Whether the prompt and the token limit together are more than the model's context."""
    return bool(_CONTEXT.search(complaint))


def caps_replies(complaint: str) -> bool:
    """Whether the token limit is more than the server allows a reply, whatever the prompt."""
    message = _message(complaint)
    return bool(_LIMIT.search(message) and _TOO_HIGH.search(message))


def stated_cap(complaint: str, asked: int) -> int | None:
    """The longest reply that the server says it allows. Without a limit, many would use a far shorter default."""
    numbers = (int(number.replace(",", "")) for number in _NUMBER.findall(_message(complaint)))
    return max((number for number in numbers if SMALLEST_CAP <= number < asked), default=None)


def out_of_credit(complaint: str) -> bool:
    """Such a 429 does not pass by waiting."""
    return "insufficient_quota" in complaint


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that the server asks to be left alone for."""
    value = headers.get("retry-after", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", value):
        return float(value)
    with contextlib.suppress(ValueError, TypeError):
        return max(0.0, (parsedate_to_datetime(value) - datetime.now(UTC)).total_seconds())
    return None


def _message(complaint: str) -> str:
    """The sentence within a JSON error, without the codes and ids around it."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        body = json.loads(complaint)
        return str(body.get("error", body)["message"])
    return complaint
