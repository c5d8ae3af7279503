"""An append-only JSON Lines log, from which a killed run continues."""

import fcntl
import json
import os
import threading
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from kernelloop.core.errors import UserError, cannot
from kernelloop.core.files import parse_row

LOCK_TRIES, LOCK_PAUSE = 6, 0.05


def read_journal(path: str | Path) -> Iterator[dict[str, Any]]:
    """The whole rows of a journal, oldest first, one at a time. A missing file has none."""
    with cannot(f"read {path}"), suppress(FileNotFoundError), Path(path).open("rb") as file:
        for number, line in enumerate(file, 1):
            if isinstance(row := parse_row(line), dict):
                yield row
            elif line.endswith(b"\n") and line.strip():  # A kill can only tear the line that has no end.
                raise UserError(f"{path}, line {number}: not a JSON object; delete that line to continue")


def in_use(path: str | Path) -> bool:
    """Whether a run has this journal open. On a file system that has no locks, none seems to."""
    with suppress(OSError), Path(path).open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _take_lock(fd: int) -> bool:
    """False if a run holds it. `in_use` holds it too, but only for a moment."""
    for _ in range(LOCK_TRIES):
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(LOCK_PAUSE)
            continue
        except OSError:
            pass  # Some network file systems have no locks.
        return True
    return False


class Journal:
    """Open for appending, by one run at a time. A row outlives the process once `append` has returned.

    with Journal(path) as journal:
        done = {row["key"] for row in journal}
        journal.append({"key": ...})
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._lock = threading.Lock()
        with cannot(f"write {path}"):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._fd = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        if not _take_lock(self._fd):
            os.close(self._fd)
            raise UserError(f"another run is writing {path}: wait for it, or choose another output")
        _journals.add(self)
        self._mend()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return read_journal(self.path)

    def append(self, *rows: Mapping[str, Any]) -> None:
        """Add rows. Safe to call from several threads."""
        data = "".join(json.dumps(row) + "\n" for row in rows).encode()
        with self._lock:
            try:
                while data:
                    data = data[os.write(self._fd, data) :]
            except OSError as error:
                self._mend()
                raise UserError(f"cannot write {self.path}: {error.strerror}") from None

    def close(self) -> None:
        with self._lock:
            if self._fd >= 0:
                os.close(self._fd)
                self._fd = -1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _mend(self) -> None:
        """Make the file end with a whole line, so that the next row is not glued to a torn one."""
        start, tail = os.fstat(self._fd).st_size, b""
        while start and b"\n" not in tail:
            size = min(start, max(1 << 16, len(tail)))
            start -= size
            tail = os.pread(self._fd, size, start) + tail
        kept = tail.rfind(b"\n") + 1
        if isinstance(parse_row(tail[kept:]), dict):
            os.write(self._fd, b"\n")
        elif tail[kept:]:
            os.ftruncate(self._fd, start + kept)


def _close_inherited() -> None:
    """A forked child, such as a data loader's worker, would keep the locks after its run was killed."""
    for journal in _journals:
        journal._lock = threading.Lock()  # The thread that may have held it was not forked.
        journal.close()


_journals = weakref.WeakSet[Journal]()
os.register_at_fork(after_in_child=_close_inherited)
