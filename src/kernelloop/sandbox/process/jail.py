"""Confining a process, with no need for root or a container. `sandbox/README.md` says what this stops."""

import contextlib
import functools
import importlib.util
import os
import re
import resource
import site
import struct
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

from kernelloop.core.record import Record
from kernelloop.sandbox.process import landlock, seccomp

SYSTEM = """
    /bin /lib /lib64 /usr/bin /usr/lib /usr/lib64 /usr/libexec /usr/include /usr/local/lib /usr/local/nvidia
    /sbin/ldconfig /sbin/ldconfig.real /etc/ld.so.cache
    /etc/alternatives /dev/urandom /dev/zero /sys/devices/system /sys/kernel/mm
    /proc/cpuinfo /proc/meminfo
""".split()  # noqa: SIM905
GPU = """
    /proc/driver /proc/devices /proc/modules /proc/filesystems /proc/sys/vm /sys/devices /sys/bus /sys/module
""".split()  # noqa: SIM905
SHARED_LIBRARY = re.compile(r".+\.so(\.[0-9][\w.]*)?")
NO_NEW_PRIVILEGES, CAPABILITIES_V3 = 38, 0x20080522


class Limits(Record):
    """What a jailed process may use, together with all that it starts."""

    memory: int = 8 << 30
    disk: int = 1 << 30
    files: int = 20_000
    tasks: int = 64
    """Processes and threads."""
    output: int | None = 1 << 20
    gpu: int | None = None
    trusted: bool = False
    """It runs a task and our own code, but no answer's Python."""


def problem() -> str | None:
    """Why this machine cannot enforce the jail."""
    if sys.platform != "linux":
        return "the jail needs Linux"
    if not re.fullmatch(r"([1-9][0-9]?)?", os.environ.get(landlock.FORCED_ABI, "")):
        return f"{landlock.FORCED_ABI} must be a version of Landlock, such as 1"
    if landlock.abi() < landlock.MIN_ABI:
        return "the jail needs Landlock (Linux 5.13 or later, with `landlock` among the enabled security modules)"
    try:
        seccomp.library()
    except OSError:
        return "the jail needs libseccomp (install the package libseccomp2 or libseccomp)"
    return None


@functools.cache
def readable() -> list[str]:
    """The Python installation, the system's libraries and compilers, and nothing of the user's."""
    paths = [*SYSTEM, *site.getsitepackages(), *map(sysconfig.get_path, ("stdlib", "platstdlib", "include", "scripts"))]
    paths += [f"{prefix}/{name}" for prefix in (sys.prefix, sys.base_prefix) for name in ("lib", "bin", "pyvenv.cfg")]
    paths += filter(None, [os.environ.get("CUDA_HOME")])
    folders = [*map(Path, paths)]
    for name in "kernelloop", "torch", "triton", "numpy", "nvidia", "cuda", "einops", "pydantic":
        spec = importlib.util.find_spec(name)
        folders += map(Path, spec.submodule_search_locations or []) if spec else []
    places = dict.fromkeys(Path(os.path.realpath(folder)) for folder in folders if os.access(folder, os.F_OK))
    places |= dict.fromkeys(library for library in _libraries() if places.keys().isdisjoint(library.parents))
    return ["/proc/self", *map(str, places)]


def _libraries() -> Iterator[Path]:
    """The shared libraries in the folders of LD_LIBRARY_PATH, where some machines keep `libcuda`.

    The folders themselves stay closed, since one may be a user's home or project.
    """
    files: list[Path] = []
    for folder in library_path():
        with contextlib.suppress(OSError):
            files += [file for file in Path(folder).iterdir() if SHARED_LIBRARY.fullmatch(file.name)]
    for target in {Path(os.path.realpath(file)) for file in files}:
        with contextlib.suppress(OSError):
            if target.is_file() and _is_binary(target):
                yield target


def _is_binary(file: Path) -> bool:
    with file.open("rb") as opened:
        return opened.read(4) == b"\x7fELF"


def library_path() -> list[str]:
    """The entries of LD_LIBRARY_PATH. An empty or relative one would name a child's own folder, and is left out."""
    return [entry for entry in re.split("[:;]", os.environ.get("LD_LIBRARY_PATH", "")) if entry.startswith("/")]


def prepare() -> None:
    """Work out, before any fork, what `enter` would otherwise work out in each child."""
    readable()
    if problem() is None:
        for limits in Limits(), Limits(trusted=True), Limits(gpu=0):
            _filter(limits, landlock.abi())


def _filter(limits: Limits, version: int) -> seccomp.Filter:
    gpu = limits.gpu is not None
    return seccomp.compiled(gpu, locks=limits.trusted or gpu, truncate=version >= landlock.TRUNCATE_ABI)


def enter(scratch: Path, limits: Limits, enforce: bool) -> None:
    """Move into `scratch`, and give up everything else. The caller must have just one thread."""
    os.chdir(scratch)
    tempfile.tempdir = str(scratch)
    for name in "HOME", "TMPDIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR":
        os.environ[name] = str(scratch)
    os.environ["CUDA_VISIBLE_DEVICES"] = _visible(limits.gpu)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (limits.disk, limits.disk))
    if limits.gpu is None:  # CUDA reserves far more address space than it uses.
        size = int(read_proc("/proc/self/statm").split()[0]) * resource.getpagesize() + limits.memory
        resource.setrlimit(resource.RLIMIT_AS, (size, size))
    _offer_to_oom_killer(500 if limits.trusted else 1000)
    if not limits.trusted and limits.gpu is None:
        os.nice(10)
    if not enforce:
        return
    read, write = readable(), [str(scratch), "/dev/null"]
    if limits.gpu is not None:
        read = [*read, *GPU]
        write += [*map(str, Path("/dev").glob("nvidia*")), "/dev/dxg", "/proc/self/task"]
    version = landlock.abi()
    calls = _filter(limits, version)
    landlock.checked(landlock.libc.prctl(NO_NEW_PRIVILEGES, 1, 0, 0, 0))
    landlock.restrict(read, write, version)
    landlock.checked(landlock.libc.capset(struct.pack("=Ii", CAPABILITIES_V3, 0), bytes(24)))
    calls.load()


def _offer_to_oom_killer(score: int) -> None:
    """Be killed before the judge when memory runs out. The score is never lowered, which most pods forbid."""
    with contextlib.suppress(OSError):
        if int(read_proc("/proc/self/oom_score_adj")) < score:
            Path("/proc/self/oom_score_adj").write_bytes(b"%d" % score)


def read_proc(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        return file.read()


def _visible(gpu: int | None) -> str:
    """`gpu` counts among the GPUs that the user's own CUDA_VISIBLE_DEVICES leaves."""
    if gpu is None:
        return ""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    return chosen.split(",")[gpu] if chosen else str(gpu)
