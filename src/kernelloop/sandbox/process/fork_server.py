"""The judge's side of its processes: one warm parent, a supervisor for each child, and the children."""

import contextlib
import os
import queue
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path

from kernelloop.core.record import Record
from kernelloop.sandbox.process import landlock
from kernelloop.sandbox.process.jail import Limits, library_path
from kernelloop.sandbox.process.supervisor import LOST_FOLDER, Exit, Start
from kernelloop.sandbox.process.temporary import TemporaryFolder, cannot_write
from kernelloop.sandbox.process.wire import Broken, Channel

PASSED_ON = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "OPENBLAS_CORETYPE", "PYTHONUSERBASE", landlock.FORCED_ABI)
ORPHANED = "lost its supervisor"
START_SECONDS, DYING_SECONDS = 300, 2
ROOM_TO_START = 1 << 20
MFD_CLOEXEC = 1
JOB_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
"""What a scheduler may send to every process of a job. Ours block them, and end and tidy up when the judge does."""


class Child:
    """A jailed process, and the channel to it."""

    def __init__(self, channel: Channel, supervisor: Channel, ended: Callable[[Channel, Exit], None]) -> None:
        self.channel, self._supervisor, self._ended = channel, supervisor, ended
        self._exit: Exit | None = None

    def stop(self, dying: bool = False) -> Exit:
        """End it and all that it started. One that is `dying` gets a moment to show why."""
        if self._exit is None:
            try:
                self._supervisor.wait(DYING_SECONDS if dying else 0)
                self._supervisor.send("stop")
                self._exit = Exit.model_validate_json(self._supervisor.receive(timeout=60).text)
                self._ended(self._supervisor, self._exit)
            except (Broken, TimeoutError):
                self._exit = Exit(reason=ORPHANED, output="")
                self._supervisor.close()
            self.channel.close()
        return self._exit


class ForkServer:
    """Starts children by forking a parent that has torch and Triton loaded, and starts it again if it dies."""

    def __init__(self, setup: Record, enforce: bool) -> None:
        self.folder = TemporaryFolder()
        self.lost_folders = 0
        """How many children have had their scratch folder deleted under them."""
        self._setup, self._enforce = setup, enforce
        self._idle: queue.SimpleQueue[Channel] = queue.SimpleQueue()
        self._channels: weakref.WeakSet[Channel] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._parent: subprocess.Popen[bytes] | None = None
        self._parents_folder: Path | None = None
        self._lock_files: dict[str, int] = {}
        self._closed = False

    def start(self, role: str, limits: Limits) -> Child:
        """A new child. Supervisors that have died are passed over, and a parent that has is started again."""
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
                start = Start(role=role, limits=limits, enforce=self._enforce, root=str(self._root()))
                supervisor.send(start, fds=[far.fileno()])
                if problem := supervisor.receive(timeout=START_SECONDS).json():
                    raise Broken(problem)
                with self._lock:
                    self._channels.add(near)
                return Child(near, supervisor, self._ended)
            except (Broken, TimeoutError):
                for channel in filter(None, [near, supervisor]):
                    channel.close()
                if failures > 2 or self._closed:
                    raise
                time.sleep(0.1 * failures)
            finally:
                far.close()

    def open_lock(self, name: str) -> int:
        """A new descriptor, for `flock`, of the one file that has this name. It is in memory, safe from cleaners."""
        with self._lock:
            self._check_open()
            if name not in self._lock_files:
                self._lock_files[name] = landlock.checked(landlock.libc.memfd_create(name.encode(), MFD_CLOEXEC))
            return os.open(f"/proc/self/fd/{self._lock_files[name]}", os.O_RDONLY)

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
            while self._lock_files:
                os.close(self._lock_files.popitem()[1])
            self.folder.close()

    def _check_open(self) -> None:
        if self._closed:
            raise Broken("the judge is closed")

    def _ended(self, supervisor: Channel, ending: Exit) -> None:
        if ending.reason == LOST_FOLDER:
            self.lost_folders += 1
        self._idle.put(supervisor)

    def _root(self) -> Path:
        """The temporary folder. The parent is told of a new one, since it removes it if this process is killed."""
        root = self.folder.path()
        if root != self._parents_folder:
            with self._lock:
                self._control.send(str(root))
                self._parents_folder = root
        return root

    def _new_supervisor(self) -> Channel:
        with self._lock:
            self._check_open()
            if self._parent is None or self._parent.poll() is not None:
                self._start_parent()
            near, far = Channel.pair()
            with contextlib.closing(far):
                self._control.send("fork", fds=[far.fileno()])
            self._channels.add(near)
            return near

    def _start_parent(self) -> None:
        if problem := self.folder.problem(ROOM_TO_START):
            raise Broken(problem)
        root = self._parents_folder = self.folder.path()
        try:
            log = (root / "parent.log").open("w+", errors="replace")
        except OSError as error:
            raise Broken(cannot_write(error)) from None
        self._control, far = Channel.pair()
        with log:
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)  # The parent inherits it.
            try:
                self._parent = subprocess.Popen(
                    [sys.executable, "-P", "-m", "kernelloop.sandbox.runtime.parent", str(far.fileno())],
                    env=environment() | {"TMPDIR": str(root)},
                    cwd=root,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[far.fileno()],
                    start_new_session=True,
                )
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                far.close()
            try:
                self._control.send(self._setup)
                self._control.receive(timeout=START_SECONDS)
            except (Broken, TimeoutError):
                self._parent.kill()
                self._parent.wait()
                log.seek(0)
                raise Broken(f"the judge could not start: {log.read()[-1000:]}") from None


def environment() -> dict[str, str]:
    """All that a jailed process sees of an environment: where Python, CUDA and the compilers are."""
    env = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
    imports = [*filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)), Path(__file__).parents[3]]
    tools = [str(Path(sys.executable).parent), "/usr/bin", "/bin"]
    if cuda := _cuda_home():
        env["CUDA_HOME"] = cuda
        tools.append(f"{cuda}/bin")
    if libraries := library_path():
        env["LD_LIBRARY_PATH"] = os.pathsep.join(libraries)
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
