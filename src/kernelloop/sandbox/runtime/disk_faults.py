"""Telling a fault of the judge's temporary disk from a fault of the task or the answer."""

import errno
import functools
import os
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from kernelloop.sandbox.process.fork_server import ForkServer
from kernelloop.sandbox.types import Refusal, Settings, Status

ROOM, ROOM_TO_BUILD = 16 << 20, 128 << 20
"""The free bytes that Triton's compiler may count on, and those that nvcc may."""
NO_SPACE = os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT)


class HasForkServer(Protocol):
    """What runs the stages of a verdict."""

    fork_server: ForkServer
    settings: Settings


P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S", bound=HasForkServer)


def excuse_disk_faults(stage: Callable[Concatenate[S, P], R]) -> Callable[Concatenate[S, P], R]:
    """Make a stage's refusal a `judge_error` if the disk was full, or a cleaner deleted a child's folder.

    The disk is looked at before the stage's child starts and after its files are removed, so nothing that the child
    writes or says can earn the excuse. Its words earn only a second try, as a neighbour may have filled the disk
    for a moment.
    """

    @functools.wraps(stage)
    def excused(runner: S, /, *args: P.args, **kwargs: P.kwargs) -> R:
        server, room = runner.fork_server, ROOM_TO_BUILD if runner.settings.engine == "live" else ROOM
        retried = False
        while True:
            lost_before, problem = server.lost_folders, server.folder.problem(room)
            try:
                return stage(runner, *args, **kwargs)
            except Refusal as refusal:
                if problem := problem or server.folder.problem(room):
                    raise Refusal(Status.JUDGE_ERROR, problem) from None
                lost = server.lost_folders > lost_before
                if retried and lost:
                    raise Refusal(Status.JUDGE_ERROR, "something keeps deleting the judge's temporary folder") from None
                if retried or not (lost or any(words in refusal.message for words in NO_SPACE)):
                    raise
            retried = True

    return excused
