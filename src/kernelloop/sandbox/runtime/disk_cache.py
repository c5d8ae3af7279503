"""A bounded store of bytes on disk. Only the judge's own process opens it: no jailed one can even read it."""

import contextlib
import hashlib
import os
import threading
from pathlib import Path

from kernelloop.core.errors import UserError
from kernelloop.core.files import replacing

VERSION = 1
BLOCK = 4096
SLACK = 10
"""The folder is measured each time that a tenth of its limit has been written."""


def default_folder() -> Path:
    """`$KERNELLOOP_CACHE`, or `kernelloop` among the user's caches."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
    return Path(os.environ.get("KERNELLOOP_CACHE") or caches / "kernelloop").absolute()


class DiskCache:
    """A file for each key, which begins with its content's hash. The least recently used go first.

    Any number of judges may share the folder. What is damaged, or cannot be written, is only found out again.
    """

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder / f"tasks-v{VERSION}", limit
        self._room = 0
        self._lock = threading.Lock()

    def get(self, key: str) -> bytes | None:
        if not self._limit:
            return None
        try:
            stored = (self._folder / key).read_bytes()
        except OSError:
            return None
        with contextlib.suppress(OSError):
            os.utime(self._folder / key)
        return stored[32:] if stored[:32] == hashlib.sha256(stored[32:]).digest() else None

    def put(self, key: str, value: bytes) -> None:
        if (size := _on_disk(32 + len(value))) > self._limit // SLACK:
            return
        with contextlib.suppress(OSError, UserError):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds secret seeds.
            with self._lock:
                if size > self._room:
                    self._evict()
                self._room -= size
            with replacing(self._folder / key) as draft:
                draft.write_bytes(hashlib.sha256(value).digest() + value)

    def _evict(self) -> None:
        files = []
        for entry in os.scandir(self._folder):
            with contextlib.suppress(FileNotFoundError):
                files.append((entry.stat().st_mtime_ns, _on_disk(entry.stat().st_size), entry.path))
        self._room = self._limit // SLACK
        excess = sum(size for _, size, _ in files) + self._room - self._limit
        for _, size, path in sorted(files):
            if excess <= 0:
                break
            Path(path).unlink(missing_ok=True)
            excess -= size


def _on_disk(size: int) -> int:
    return -(-size // BLOCK) * BLOCK
