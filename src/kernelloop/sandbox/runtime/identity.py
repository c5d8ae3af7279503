"""What a finding of the judge depends on besides its task and settings, so that a stored one is known to be stale."""

import functools
import hashlib
import sys
from pathlib import Path

JUDGE_SOURCE = ("sandbox/**/*.py", "graph/**/*.py", "core/record.py", "tasks/resize.py")


@functools.cache
def code_digest() -> str:
    """A hash of the judge's own source."""
    root = Path(__file__).parents[2]
    files = sorted(path for pattern in JUDGE_SOURCE for path in root.glob(pattern))
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in files)).hexdigest()


@functools.cache
def installed() -> list[str]:
    """Python's version and every package's, since a task may import any of them."""
    return [sys.version, *sorted({found.name for folder in sys.path for found in Path(folder).glob("*.dist-info")})]
