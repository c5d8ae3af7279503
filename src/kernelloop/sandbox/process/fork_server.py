"""The judge's side of its processes: one warm parent, a supervisor for each child, and the children."""

import contextlib
import os
import queue
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from pathlib import Path

import kernelloop
from kernelloop.core.record import Record
from kernelloop.sandbox.process.jail import Limits
from kernelloop.sandbox.process.supervisor import Exit, Start
from kernelloop.sandbox.process.wire import Broken, Channel

PASSED_ON = ("LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "OPENBLAS_CORETYPE", "PYTHONUSERBASE")
ORPHANED = "lost its supervisor"
START_SECONDS, DYING_SECONDS = 300, 2


class Child:
    """A jailed process, and the channel to it."""

    def __init__(self, channel: Channel, supervisor: Channel, idle: "queue.SimpleQueue[Channel]") -> None:
        self.channel, self._supervisor, self._idle = channel, supervisor, idle
        self._exit: Exit | None = None

    def stop(self, dying: bool = False) -> Exit:
        """End it and all that it started. One that is `dying` gets a moment to show why."""
        if self._exit is None:
            try:
                self._supervisor.wait(DYING_SECONDS if dying else 0)
                self._supervisor.send("stop")
                self._exit = Exit.model_validate_json(self._supervisor.receive(timeout=60).text)
                self._idle.put(self._supervisor)
            except (Broken, TimeoutError):
                self._exit = Exit(reason=ORPHANED, output="")
                self._supervisor.close()
            self.channel.close()
        return self._exit


class ForkServer:
    """Starts children by forking a parent that has torch and Triton loaded, and starts it again if it dies."""

    def __init__(self, setup: Record, enforce: bool) -> None:
        self.root = Path(tempfile.mkdtemp(prefix="kernelloop-"))
        self._setup, self._enforce = setup, enforce
        self._idle: queue.SimpleQueue[Channel] = queue.SimpleQueue()
        self._channels: weakref.WeakSet[Channel] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._parent: subprocess.Popen[bytes] | None = None
        self._closed = False

    def start(self, role: str, limits: Limits) -> Child:
        """Supervisors that have died are passed over, and a parent that has is started again."""
        failures = 0
        while True:
            near, far = Channel.pair()
            supervisor = None
            try:
                supervisor = self._idle.get_nowait()
            except queue.Empty:
                failures += 1
            try:
                supervisor = supervisor or self._new_supervisor()
                supervisor.send(Start(role=role, limits=limits, enforce=self._enforce), fds=[far.fileno()])
                supervisor.receive(timeout=START_SECONDS)
                with self._lock:
                    self._channels.add(near)
                return Child(near, supervisor, self._idle)
            except (Broken, TimeoutError):
                for channel in filter(None, [near, supervisor]):
                    channel.close()
                if failures > 2 or self._closed:
                    raise
                time.sleep(0.1 * failures)
            finally:
                far.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for channel in list(self._channels):
                with contextlib.suppress(OSError):  # This wakes whoever is waiting on it.
                    channel.socket.shutdown(socket.SHUT_RDWR)
                channel.close()
            if self._parent is not None:
                self._control.close()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._parent.wait(timeout=30)
            shutil.rmtree(self.root, ignore_errors=True)

    def _new_supervisor(self) -> Channel:
        with self._lock:
            if self._closed:
                raise Broken("the judge is closed")
            if self._parent is None or self._parent.poll() is not None:
                self._start_parent()
            near, far = Channel.pair()
            with contextlib.closing(far):
                self._control.send("fork", fds=[far.fileno()])
            self._channels.add(near)
            return near

    def _start_parent(self) -> None:
        self._control, far = Channel.pair()
        self.root.mkdir(mode=0o700, exist_ok=True)
        log = self.root / "parent.log"
        with contextlib.closing(far), log.open("wb") as output:
            self._parent = subprocess.Popen(
                [sys.executable, "-P", "-m", "kernelloop.sandbox.runtime.parent", str(far.fileno())],
                env=environment(),
                cwd=self.root,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[far.fileno()],
                start_new_session=True,
            )
        try:
            self._control.send(self._setup)
            self._control.receive(timeout=START_SECONDS)
        except (Broken, TimeoutError):
            self._parent.kill()
            self._parent.wait()
            raise Broken(f"the judge could not start: {log.read_text(errors='replace')[-1000:]}") from None


def environment() -> dict[str, str]:
    """All that a jailed process sees of an environment: where Python, CUDA and the compilers are."""
    env = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
    imports = [*filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)), Path(kernelloop.__file__).parents[1]]
    tools = [str(Path(sys.executable).parent), "/usr/bin", "/bin"]
    if cuda := _cuda_home():
        env["CUDA_HOME"] = cuda
        tools.append(f"{cuda}/bin")
    return env | {
        "PATH": os.pathsep.join(tools),
        "PYTHONPATH": os.pathsep.join(str(Path(str(entry)).resolve()) for entry in imports),
        "LANG": "C.UTF-8",
        "USER": "kernelloop",
        # A child that is forked after threaded work hangs.
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "MAX_JOBS": "2",
        "CUDA_CACHE_DISABLE": "1",
    }


def _cuda_home() -> str | None:
    nvcc = shutil.which("nvcc")
    places: list[str | None] = [
        os.environ.get("CUDA_HOME"),
        "/usr/local/cuda",
        str(Path(nvcc).resolve().parents[1]) if nvcc else None,
    ]
    toolkits = (Path(place).resolve() for place in places if place)
    return next((str(place) for place in toolkits if (place / "nvvm").is_dir()), None)
