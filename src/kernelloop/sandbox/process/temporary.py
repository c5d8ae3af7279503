"""The judge's temporary folder, which holds a scratch folder for each child."""

import contextlib
import fcntl
import functools
import os
import shutil
import tempfile
import threading
from pathlib import Path

from kernelloop.sandbox.process.wire import Broken

MIN_FREE_FILES = 256


class TemporaryFolder:
    """A private folder that is made when it is first needed, and again if a cleaner has deleted it."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._held: int | None = None
        self._lock = threading.Lock()
        self._closed = False

    @functools.cached_property
    def _base(self) -> Path:
        return Path(tempfile.gettempdir())

    def path(self) -> Path:
        with self._lock:
            if self._closed:
                raise Broken("the judge is closed")
            try:
                return self._current() or self._make()
            except OSError as error:
                raise Broken(cannot_write(error)) from None

    def problem(self, room: int) -> str | None:
        """Why its disk cannot take `room` more bytes."""
        try:
            self._base.mkdir(parents=True, exist_ok=True)
            disk = os.statvfs(self._base)
            with tempfile.TemporaryFile(dir=self._base) as file:  # A user's quota shows only in a write.
                file.write(bytes(4096))
        except OSError as error:
            return cannot_write(error)
        # A file system without a limit counts 0 in all.
        if disk.f_blocks and disk.f_bavail * disk.f_frsize < room:
            return f"the judge's temporary disk has less than {room >> 20} MiB free: make room, or set TMPDIR"
        if disk.f_files and disk.f_favail < MIN_FREE_FILES:
            return "the judge's temporary disk can take few more files: make room, or set TMPDIR"
        return None

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if path := self._current():
                shutil.rmtree(path, ignore_errors=True)
            self._release()

    def _current(self) -> Path | None:
        """None if it is gone, even if another folder has taken its name."""
        if self._path is not None and self._held is not None:
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(self._path.lstat(), os.fstat(self._held)):
                    return self._path
        return None

    def _make(self) -> Path:
        self._release()
        self._base.mkdir(parents=True, exist_ok=True)
        self._path = Path(tempfile.mkdtemp(prefix="kernelloop-", dir=self._base))
        self._held = os.open(self._path, os.O_RDONLY | os.O_DIRECTORY)
        with contextlib.suppress(OSError):  # systemd's cleaner passes over a folder that is locked.
            fcntl.flock(self._held, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return self._path

    def _release(self) -> None:
        if self._held is not None:
            os.close(self._held)
        self._held = None


def cannot_write(error: OSError) -> str:
    return f"the judge cannot write to its temporary disk ({error.strerror}): make room, or set TMPDIR"


def remove_scratch(scratch: Path) -> None:
    """Remove a child's folder, in which folders may be unreadable or nested without end.

    Each is opened up and lifted to the top, so that no path grows long.
    """
    pending = [str(scratch)]
    while pending:
        with contextlib.suppress(OSError):
            for entry in list(os.scandir(pending.pop())):
                if entry.is_dir(follow_symlinks=False):
                    pending.append(f"{scratch}/{os.urandom(8).hex()}")
                    os.chmod(entry.path, 0o700)  # noqa: PTH101
                    os.rename(entry.path, pending[-1])  # noqa: PTH104
                else:
                    os.unlink(entry.path)  # noqa: PTH108
    shutil.rmtree(scratch, ignore_errors=True)
