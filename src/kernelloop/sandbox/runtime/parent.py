"""The warm parent: loads torch and Triton once, then forks a supervisor whenever the judge asks for one."""

import contextlib
import gc
import importlib
import os
import shutil
import signal
import sys
import traceback
import warnings
from pathlib import Path
from unittest import mock

from kernelloop.sandbox.check import sanitize, worker
from kernelloop.sandbox.engines import live_child
from kernelloop.sandbox.process import cgroup, huge_pages, jail, supervisor
from kernelloop.sandbox.process.wire import Broken, Channel
from kernelloop.sandbox.protocol.jobs import Target
from kernelloop.sandbox.record import recorder, tracer

ROLES = {
    "trace": tracer.serve,
    "record": recorder.serve,
    "work": worker.serve,
    "live": live_child.serve,
    "sanitize": sanitize.serve,
}
MANY_CORES = 4
"""From here on, a judge is taken to be for many answers, whose cheaper forks are worth a second at the start."""


def main(control: Channel) -> None:
    """Serve the judge until it goes away, then remove its temporary folder.

    A message with a descriptor asks for a supervisor. One without names a new temporary folder.
    """
    root = Path(os.environ["TMPDIR"])
    with contextlib.suppress(Broken):
        _warm_up(Target.model_validate_json(control.receive().text), root)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        control.send("ready")
        while True:
            message = control.receive(fds=1)
            if message.fds:
                _fork_supervisor(control, Channel(message.fds[0]))
            else:
                root = Path(message.json())
    with contextlib.suppress(ChildProcessError):
        os.wait()  # With SIGCHLD ignored, this ends when every supervisor has.
    shutil.rmtree(root, ignore_errors=True)
    os._exit(0)


def _warm_up(target: Target, root: Path) -> None:
    warnings.simplefilter("ignore")
    os.environ["TRITON_CACHE_DIR"] = str(root / "warm")
    # A child cannot use CUDA if its parent has so much as counted the GPUs, which some imports do.
    with mock.patch("torch.cuda.is_available", return_value=False):
        importlib.import_module("torch.utils.cpp_extension")
        recorder.warm_up(target)
    jail.prepare()
    gc.collect()
    gc.freeze()  # Or each child's collector would touch, and so copy, every page.
    huge_pages.advise_programs()
    if cgroup.cores() >= MANY_CORES:
        huge_pages.collapse_heap()


def _fork_supervisor(control: Channel, orders: Channel) -> None:
    if os.fork() == 0:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        control.close()
        try:
            supervisor.serve(orders, ROLES)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    orders.close()


if __name__ == "__main__":
    main(Channel(int(sys.argv[1])))
