"""Confining a process, with no need for root or a container. `sandbox/README.md` says what this stops."""

import functools
import importlib.util
import os
import resource
import site
import struct
import sys
import sysconfig
import tempfile
from pathlib import Path

from kernelloop.core.record import Record
from kernelloop.sandbox.process import landlock, seccomp

SYSTEM = """
    /bin /lib /lib64 /usr/bin /usr/lib /usr/lib64 /usr/libexec /usr/include /usr/local/lib /usr/local/nvidia
    /sbin/ldconfig /sbin/ldconfig.real /etc/ld.so.cache
    /etc/alternatives /dev/urandom /dev/zero /sys/devices/system /sys/kernel/mm
    /proc/self /proc/cpuinfo /proc/meminfo
""".split()  # noqa: SIM905
GPU = """
    /proc/driver /proc/devices /proc/modules /proc/filesystems /proc/sys/vm /sys/devices /sys/bus /sys/module
""".split()  # noqa: SIM905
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
    if landlock.abi() < landlock.MIN_ABI:
        return "the jail needs Landlock (Linux 6.2 or later, with `landlock` among the enabled security modules)"
    try:
        seccomp.library()
    except OSError:
        return "the jail needs libseccomp (install the package libseccomp2 or libseccomp)"
    return None


@functools.cache
def readable() -> list[Path]:
    """The Python installation, the system's libraries and compilers, and nothing of the user's."""
    paths = [*SYSTEM, *site.getsitepackages(), *map(sysconfig.get_path, ("stdlib", "platstdlib", "include", "scripts"))]
    paths += [f"{prefix}/{name}" for prefix in (sys.prefix, sys.base_prefix) for name in ("lib", "bin", "pyvenv.cfg")]
    paths += filter(None, [os.environ.get("CUDA_HOME")])
    folders = [*map(Path, paths)]
    for name in "kernelloop", "torch", "triton", "numpy", "nvidia", "cuda", "einops", "pydantic":
        spec = importlib.util.find_spec(name)
        folders += map(Path, spec.submodule_search_locations or []) if spec else []
    return folders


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
        size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + limits.memory
        resource.setrlimit(resource.RLIMIT_AS, (size, size))
    Path("/proc/self/oom_score_adj").write_text("500" if limits.trusted else "1000")
    if not limits.trusted and limits.gpu is None:
        os.nice(10)
    if not enforce:
        return
    read, write = readable(), [scratch, Path("/dev/null")]
    if limits.gpu is not None:
        read = [*read, *map(Path, GPU)]
        write += [*Path("/dev").glob("nvidia*"), Path("/dev/dxg"), Path("/proc/self/task")]
    landlock.checked(landlock.libc.prctl(NO_NEW_PRIVILEGES, 1, 0, 0, 0))
    landlock.restrict(read, write)
    landlock.checked(landlock.libc.capset(struct.pack("=Ii", CAPABILITIES_V3, 0), bytes(24)))
    seccomp.restrict(gpu=limits.gpu is not None, locks=limits.trusted or limits.gpu is not None)


def _visible(gpu: int | None) -> str:
    """`gpu` counts among the GPUs that the user's own CUDA_VISIBLE_DEVICES leaves."""
    if gpu is None:
        return ""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    return chosen.split(",")[gpu] if chosen else str(gpu)
