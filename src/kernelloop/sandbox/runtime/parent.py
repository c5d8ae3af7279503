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

from kernelloop.sandbox.check import worker
from kernelloop.sandbox.engines import live_child
from kernelloop.sandbox.process import jail, supervisor
from kernelloop.sandbox.process.wire import Broken, Channel
from kernelloop.sandbox.protocol.jobs import Target
from kernelloop.sandbox.record import recorder, tracer

ROLES = {"trace": tracer.serve, "record": recorder.serve, "work": worker.serve, "live": live_child.serve}


def main(control: Channel) -> None:
    root = Path.cwd()
    warnings.simplefilter("ignore")
    os.environ["TRITON_CACHE_DIR"] = str(root / "warm")
    # A child cannot use CUDA if its parent has so much as counted the GPUs, which some imports do.
    with mock.patch("torch.cuda.is_available", return_value=False):
        importlib.import_module("torch.utils.cpp_extension")
        recorder.warm_up(Target.model_validate_json(control.receive().text))
    jail.readable()
    gc.collect()
    gc.freeze()  # Or each child's collector would touch, and so copy, every page.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with contextlib.suppress(Broken):
        control.send("ready")
        while True:
            orders = Channel(control.receive(fds=1).fds[0])
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                control.close()
                try:
                    supervisor.serve(orders, root, ROLES)
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(0)
            orders.close()
    with contextlib.suppress(ChildProcessError):
        os.wait()  # With SIGCHLD ignored, this ends when every supervisor has.
    shutil.rmtree(root, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main(Channel(int(sys.argv[1])))
