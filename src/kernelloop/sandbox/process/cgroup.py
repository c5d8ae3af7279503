"""The cores and memory that this process may use, which in a container or a batch job are less than the machine's."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

SELF = Path("/proc/self")


def cores(process: Path = SELF) -> int:
    """The cores that it may run on, or its CPU quota rounded up if that is less."""
    limits = [len(os.sched_getaffinity(0))]
    for group in _groups("cpu", process):
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():  # No quota is "max" in version 2, and -1 in version 1.
            limits.append(math.ceil(int(words[0]) / int(words[1])))
    return min(limits)


def memory(process: Path = SELF) -> int:
    """The bytes of physical memory, or its memory limit if that is less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _groups("memory", process):
        words = _words(group / "memory.max") + _words(group / "memory.limit_in_bytes")
        limits += [int(word) for word in words if word.isdigit()]
    return min(limits)


def _groups(controller: str, process: Path) -> Iterator[Path]:
    """The folders of the process's cgroup and of those above it, whose limits bind it too."""
    memberships = {}
    for line in _text(process / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            memberships["cgroup2"] = Path(path)
        elif controller in controllers.split(","):
            memberships["cgroup"] = Path(path)
    for line in _text(process / "mountinfo").splitlines():
        fields = line.split(" ")
        root, mounted_at, kind, options = fields[3], fields[4], fields[-3], fields[-1].split(",")
        if kind in memberships and (kind == "cgroup2" or controller in options):
            # A container may be shown only its own part of the tree.
            inside = memberships[kind].relative_to(root) if memberships[kind].is_relative_to(root) else Path()
            yield from (mounted_at / level for level in (inside, *inside.parents))


def _words(file: Path) -> list[str]:
    return _text(file).split()


def _text(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""
