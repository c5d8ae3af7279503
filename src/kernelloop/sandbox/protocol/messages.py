"""Making a message fit for a person's terminal and a model's context."""

import re

from kernelloop.sandbox.types import MAX_MESSAGE

PATH = re.compile(r"(?<![\w.)\]/])(?:/[\w.+@-]+){2,}/?")
CONTROL = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def tidy(text: str) -> str:
    """No host paths, no control characters, and at most `MAX_MESSAGE` characters."""
    text = PATH.sub(
        lambda path: path[0].rstrip("/").rpartition("/")[2], CONTROL.sub("", text[: 4 * MAX_MESSAGE])
    ).strip()
    return text if len(text) <= MAX_MESSAGE else text[: MAX_MESSAGE - 3] + "..."


def compiler_lines(output: str) -> str:
    """What a compiler printed about its errors: Triton's later passes say nothing of them in the exception."""
    return "\n".join([line[:300] for line in output.splitlines() if re.search(r"\b(error|fatal)\b ?:", line)][:3])
