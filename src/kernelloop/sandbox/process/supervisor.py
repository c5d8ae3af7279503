"""A supervisor forks one jailed child at a time, holds it to its limits, and leaves nothing of it behind.

Its orders come in pairs: start a child, then stop it. It sends the child's `Exit` as soon as there is one. Tasks and
answers go straight to the child, so none finds an earlier one's data in the memory that it inherits.
"""

# ruff: noqa: PTH116, PTH208  (After a fork, pathlib touches and so copies many more pages.)

import contextlib
import os
import resource
import select
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NoReturn

from kernelloop.core.record import Record
from kernelloop.sandbox.process import jail, landlock, temporary
from kernelloop.sandbox.process.wire import Broken, Channel

PERIOD = 0.05
TRUSTED_PERIOD = 0.5
"""How often the totals of a child that runs no answer's Python are counted."""
KEPT_OUTPUT = 16_384
DIE_WITH_PARENT, ADOPT_ORPHANS = 1, 36
LOST_FOLDER = "lost its temporary folder"

Roles = Mapping[str, Callable[[Channel], None]]


class Start(Record):
    """The order to start a child, in a new scratch folder under `root`."""

    role: str
    limits: jail.Limits
    enforce: bool
    root: str


class Exit(Record):
    """How a child ended, and the last that it printed."""

    reason: str
    """Why the child ended by itself or was ended for its excess; empty if it was only told to stop."""
    output: str


def serve(orders: Channel, roles: Roles) -> None:
    """Follow orders until the judge goes away. The reply to a `Start` is null, or why there is no child."""
    landlock.libc.prctl(ADOPT_ORPHANS, 1, 0, 0, 0)
    with contextlib.suppress(Broken):
        while True:
            message = orders.receive(fds=1)
            start = Start.model_validate_json(message.text)
            scratch = Path(start.root, os.urandom(8).hex())
            try:
                scratch.mkdir(mode=0o700)
            except OSError as error:
                os.close(message.fds[0])
                orders.send(temporary.cannot_write(error))
                continue
            try:
                ending = _supervise(start, message.fds[0], scratch, orders, roles)
            finally:
                temporary.remove_scratch(scratch)
            orders.send(ending)
            orders.receive()


def _supervise(start: Start, channel: int, scratch: Path, orders: Channel, roles: Roles) -> Exit:
    output, sink = os.pipe()
    pid = os.fork()
    if pid == 0:
        _become_child(start, channel, sink, scratch, roles)
    os.close(sink)
    os.close(channel)
    with contextlib.suppress(OSError):
        os.setpgid(pid, pid)
    try:
        orders.send(None)
        return _watch(pid, orders, output, scratch, start.limits)
    finally:
        os.close(output)
        _end_group(pid)


def _become_child(start: Start, channel: int, sink: int, scratch: Path, roles: Roles) -> NoReturn:
    try:
        os.setpgid(0, 0)
        landlock.libc.prctl(DIE_WITH_PARENT, signal.SIGKILL, 0, 0, 0)
        os.dup2(sink, 1)
        os.dup2(sink, 2)
        _close_all_but({0, 1, 2, channel})
        jail.enter(scratch, start.limits, start.enforce)
        roles[start.role](Channel(channel))
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)
    os._exit(0)


def _close_all_but(kept: set[int]) -> None:
    """Not `os.closerange`, which in some builds of Python tries every number up to the limit of open files."""
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - kept:
        with contextlib.suppress(OSError):  # The listing's own is closed already.
            os.close(fd)


def _watch(pid: int, orders: Channel, output: int, scratch: Path, limits: jail.Limits) -> Exit:
    kept, printed, reason = b"", 0, ""
    sources = [orders.fileno(), output]
    period = TRUSTED_PERIOD if limits.trusted else PERIOD
    due = time.monotonic() + period
    while not reason and scratch.exists():
        ready = select.select(sources, [], [], PERIOD)[0]
        if output in ready:
            chunk = os.read(output, 1 << 16)
            kept, printed = (kept + chunk)[-KEPT_OUTPUT:], printed + len(chunk)
            if not chunk:
                sources.remove(output)
            if limits.output is not None and printed > limits.output:
                reason = f"printed more than {limits.output:,} bytes"
        elif orders.fileno() in ready:
            break
        if time.monotonic() > due:
            reason = reason or _death(pid) or _excess(scratch, limits)
            due = time.monotonic() + period
    # Only something outside the jail can remove the folder itself.
    reason = (reason or _death(pid)) if scratch.exists() else LOST_FOLDER
    return Exit(reason=reason, output=kept.decode(errors="replace"))


def _death(pid: int) -> str:
    """How the child ended, if it has. It stays unreaped, so that its id cannot pass to another process."""
    info = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if info is None:
        return ""
    if info.si_code == os.CLD_EXITED:
        return f"exited with status {info.si_status}"
    return f"was killed by signal {info.si_status} ({signal.strsignal(info.si_status)})"


def descendants(pid: int) -> Iterator[int]:
    """A thread or a process may end at any moment, which must not hide the others."""
    children: list[bytes] = []
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError):
                children += jail.read_proc(f"/proc/{pid}/task/{thread}/children").split()
    for child in map(int, children):
        yield child
        yield from descendants(child)


def _excess(scratch: Path, limits: jail.Limits) -> str:
    tasks = memory = disk = files = 0
    for pid in descendants(os.getpid()):
        with contextlib.suppress(OSError, IndexError):  # It may be ending.
            threads = os.listdir(f"/proc/{pid}/task")
            tasks += len(threads)
            # Not the first thread's figure, which reads 0 once that thread alone has exited.
            last = f"/proc/{pid}/task/{threads[-1]}"
            memory += int(jail.read_proc(f"{last}/statm").split()[1]) * resource.getpagesize()
            for fd in os.listdir(f"{last}/fd"):
                status = os.stat(f"{last}/fd/{fd}")
                disk += status.st_size if status.st_nlink == 0 and limits.gpu is None else 0
        if tasks > limits.tasks:
            return f"started more than {limits.tasks} processes and threads"
    if memory > limits.memory:
        return f"used more than {limits.memory / 2**30:.3g} GiB of memory"
    folders = [str(scratch)]
    while folders and files <= limits.files:
        try:
            for entry in os.scandir(folders.pop()):
                files += 1
                disk += entry.stat(follow_symlinks=False).st_size
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
        except FileNotFoundError:
            continue
        except OSError:
            return "made a folder that cannot be listed"
    if disk > limits.disk or files > limits.files:
        return f"wrote more than {limits.disk / 2**30:.3g} GiB or {limits.files:,} files"
    return ""


def _end_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitpid(-pid, 0)
