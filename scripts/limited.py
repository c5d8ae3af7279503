"""A time limit and a file of rows, for benchmarks whose GPU time is scarce."""

import argparse
import contextlib
import ctypes
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any


def add_limit_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seconds", type=float, default=3600, help="the limit for all of it, after the imports")
    parser.add_argument("--output", type=Path, help="each row is also appended to this file as it appears")


@dataclass
class LimitedRun:
    """Runs each piece of work in a process of its own, until the deadline."""

    deadline: float
    folder: Path
    """Temporary."""
    output: Path | None
    failed: bool = False

    @property
    def rows(self) -> list[dict[str, Any]]:
        return [*map(json.loads, (self.folder / "rows").read_text().splitlines())]

    def report(self, row: dict[str, Any], details: dict[str, Any] | None = None) -> None:
        """`details` go only to the file."""
        print(json.dumps(row), flush=True)
        for path in filter(None, (self.folder / "rows", self.output)):
            with path.open("a") as file:
                print(json.dumps(row | (details or {})), file=file)

    def run(self, name: str, work: Callable[..., object], *args: Any) -> None:
        """`work(self, *args)`. One that fails does not stop the next. None leaves a process behind."""
        context: Any = multiprocessing.get_context("spawn" if _cuda_has_started() else "fork")
        process = context.Process(target=_leading, args=(work, self, *args))
        if (left := self.deadline - time.monotonic()) > 0:
            process.start()
            try:
                process.join(left)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        if process.exitcode != 0:
            self.failed = True
            why = "stopped at the time limit" if time.monotonic() >= self.deadline else "failed"
            print(f"{name}: {why}", file=sys.stderr)


@contextlib.contextmanager
def limited_run(options: argparse.Namespace) -> Iterator[LimitedRun]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for path in filter(None, (Path(folder) / "rows", options.output)):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        yield LimitedRun(time.monotonic() + options.seconds, Path(folder), options.output)


def _leading(work: Callable[..., object], *args: Any) -> None:
    os.setpgrp()
    work(*args)


def _cuda_has_started() -> bool:
    """A fork saves the imports, but cannot use a GPU if one of them has."""
    try:
        return bool(ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)
    except OSError:
        return False
