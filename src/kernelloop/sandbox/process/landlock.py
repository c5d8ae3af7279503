"""Landlock: which files a process may touch. What its early versions do not guard, `seccomp` refuses."""

import ctypes
import errno
import functools
import os
import shutil
import stat
import struct
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
EXECUTE, WRITE_FILE, READ_FILE, READ_DIR = 1, 2, 4, 8
MAKE_CHAR, MAKE_SOCKET, MAKE_BLOCK, REFER, TRUNCATE, IOCTL = (1 << bit for bit in (6, 9, 11, 13, 14, 15))
READ = EXECUTE | READ_FILE | READ_DIR
ON_FILES = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE | IOCTL
MIN_ABI = 1
REFER_ABI, TRUNCATE_ABI, TCP_ABI, IOCTL_ABI, SCOPE_ABI = 2, 3, 4, 5, 6
"""The versions that added each right: those of Linux 5.19, 6.2, 6.7, 6.10 and 6.12."""
FORCED_ABI = "KERNELLOOP_LANDLOCK_ABI"
"""The variable that names the highest version to use, so that a new kernel can stand in for an old one."""

libc = ctypes.CDLL(None, use_errno=True)


def checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def abi() -> int:
    """The Landlock version in use, or 0 if the kernel has none."""
    offered: int = max(libc.syscall(CREATE_RULESET, None, 0, 1), 0)
    return min(offered, int(os.environ.get(FORCED_ABI) or offered))


def restrict(read: Iterable[str], write: Iterable[str], version: int) -> None:
    """Deny everything but these paths, for good. Paths that do not exist are passed over."""
    handled = REFER - 1
    for right, since in (REFER, REFER_ABI), (TRUNCATE, TRUNCATE_ABI), (IOCTL, IOCTL_ABI):
        if version >= since:
            handled |= right
    tcp = 3 if version >= TCP_ABI else 0
    signals_and_sockets = 3 if version >= SCOPE_ABI else 0
    attributes = struct.pack("=QQQ", handled, tcp, signals_and_sockets)
    ruleset = checked(libc.syscall(CREATE_RULESET, attributes, len(attributes), 0))
    for paths, access in (read, READ), (write, handled & ~(MAKE_CHAR | MAKE_BLOCK | MAKE_SOCKET)):
        for path in paths:
            try:
                fd = os.open(path, os.O_PATH | os.O_CLOEXEC)
            except OSError:
                continue
            rule = struct.pack("=Qi", access if stat.S_ISDIR(os.fstat(fd).st_mode) else access & ON_FILES, fd)
            checked(libc.syscall(ADD_RULE, ruleset, 1, rule, 0))
            # A rule names an inode, and procfs makes new ones for entries that nobody holds open.
            if not path.startswith("/proc/"):
                os.close(fd)
    checked(libc.syscall(RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)
    if version < REFER_ABI:
        os.rename, os.replace = _or_by_copy(os.rename), _or_by_copy(os.replace)


def _or_by_copy(rename: Callable[..., None]) -> Callable[..., None]:
    """`rename`, which copies as `mv` does where it cannot move.

    Version 1 lets nothing move from one folder to another, which is how Triton's cache writes each file.
    """

    @functools.wraps(rename)
    def move(src: Any, dst: Any, **folders: int | None) -> None:
        try:
            rename(src, dst, **folders)
        except OSError as error:
            if error.errno != errno.EXDEV or any(folders.values()):
                raise
            source, target = Path(os.fsdecode(src)), Path(os.fsdecode(dst))
            draft = target.with_name(f".{os.urandom(8).hex()}")
            _copy(source, draft)
            rename(draft, target)
            if _is_folder(source):
                shutil.rmtree(source)
            else:
                source.unlink()

    return move


def _copy(source: Path, target: Path) -> None:
    """Not `shutil.copytree`, which also copies attributes, as the jail forbids."""
    if _is_folder(source):
        entries = list(source.iterdir())
        target.mkdir()
        for entry in entries:
            _copy(entry, target / entry.name)
    else:
        shutil.copyfile(source, target, follow_symlinks=False)


def _is_folder(path: Path) -> bool:
    return stat.S_ISDIR(path.lstat().st_mode)
