"""Huge pages for the warm parent. Most of what a fork and an exit cost is one table entry for each page."""

import ctypes
import os
from pathlib import Path

from kernelloop.sandbox.process.landlock import libc

MADV_COLLAPSE = 25
HUGE_PAGE = 2 << 20


def collapse_heap() -> None:
    """Move this process's anonymous memory to huge pages. Where Linux cannot (before 6.1), nothing changes.

    A child that writes to one still copies only the small page that it touches.
    """
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, rights, _, _, _, *name = line.split()
        if rights == b"rw-p" and name in ([], [b"[heap]"]):
            start, end = (int(address, 16) for address in span.split(b"-"))
            # One at a time, since the first that fails would end the call.
            for page in range(start + -start % HUGE_PAGE, end - HUGE_PAGE + 1, HUGE_PAGE):
                libc.madvise(ctypes.c_void_p(page), ctypes.c_size_t(HUGE_PAGE), MADV_COLLAPSE)


def advise_programs() -> None:
    """Have the programs that are started from now on, such as ptxas, grow their heaps by huge pages."""
    os.environ["GLIBC_TUNABLES"] = f"glibc.malloc.hugetlb=1:glibc.malloc.top_pad={8 * HUGE_PAGE}"
