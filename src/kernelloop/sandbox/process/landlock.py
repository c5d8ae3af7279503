"""Landlock: which files a process may touch."""

import ctypes
import os
import struct
from collections.abc import Iterable
from pathlib import Path

CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
EXECUTE, WRITE_FILE, READ_FILE, READ_DIR = 1, 2, 4, 8
MAKE_CHAR, MAKE_SOCKET, MAKE_BLOCK, REFER, TRUNCATE, IOCTL = (1 << bit for bit in (6, 9, 11, 13, 14, 15))
READ = EXECUTE | READ_FILE | READ_DIR
ON_FILES = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE | IOCTL
MIN_ABI = 3  # The first that guards truncation: Linux 6.2.

libc = ctypes.CDLL(None, use_errno=True)


def checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def abi() -> int:
    """The kernel's Landlock version, or 0."""
    return max(libc.syscall(CREATE_RULESET, None, 0, 1), 0)


def restrict(read: Iterable[Path], write: Iterable[Path]) -> None:
    """Deny everything but these paths, for good. Paths that do not exist are passed over."""
    version = abi()
    handled = (IOCTL << 1) - 1 if version >= 5 else (TRUNCATE << 1) - 1
    tcp = 3 if version >= 4 else 0
    signals_and_sockets = 3 if version >= 6 else 0
    attributes = struct.pack("=QQQ", handled, tcp, signals_and_sockets)
    ruleset = checked(libc.syscall(CREATE_RULESET, attributes, len(attributes), 0))
    for paths, access in (read, READ), (write, handled & ~(MAKE_CHAR | MAKE_BLOCK | MAKE_SOCKET)):
        for path in paths:
            try:
                fd = os.open(path, os.O_PATH | os.O_CLOEXEC)
            except OSError:
                continue
            rule = struct.pack("=Qi", access if path.is_dir() else access & ON_FILES, fd)
            checked(libc.syscall(ADD_RULE, ruleset, 1, rule, 0))
            # A rule names an inode, and procfs makes new ones for entries that nobody holds open.
            if path.parts[1:2] != ("proc",):
                os.close(fd)
    checked(libc.syscall(RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)
