"""Finding the GPUs, in a process of its own: starting CUDA here would break the caller's later forks."""

import ctypes
import functools
import json
import subprocess
import sys

from kernelloop.sandbox.process.fork_server import environment
from kernelloop.sandbox.protocol.jobs import Target


@functools.cache
def find() -> tuple[Target, ...]:
    try:
        ctypes.CDLL("libcuda.so.1")
        probe = subprocess.run(
            [sys.executable, "-P", "-c", f"import {__name__} as gpus; gpus._print_all()"],
            env=environment(),
            capture_output=True,
            timeout=120,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return ()
    return tuple(map(Target.model_validate, json.loads(probe.stdout)))


def _describe(index: int) -> Target:
    from kernelloop.sandbox.engines.driver import checked, cuda

    device = checked(cuda.cuDeviceGet(index))

    def ask(name: str) -> int:
        return int(
            checked(cuda.cuDeviceGetAttribute(getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device))
        )

    return Target(
        name=checked(cuda.cuDeviceGetName(256, device)).partition(b"\0")[0].decode(),
        capability=(ask("COMPUTE_CAPABILITY_MAJOR"), ask("COMPUTE_CAPABILITY_MINOR")),
        multiprocessors=ask("MULTIPROCESSOR_COUNT"),
        shared_memory=ask("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        memory=checked(cuda.cuDeviceTotalMem(device)),
        l2_size=ask("L2_CACHE_SIZE"),
        bandwidth=2 * 1000 * ask("MEMORY_CLOCK_RATE") * ask("GLOBAL_MEMORY_BUS_WIDTH") / 8,
    )


def _print_all() -> None:
    from kernelloop.sandbox.engines.driver import checked, cuda

    checked(cuda.cuInit(0))
    print(json.dumps([_describe(index).model_dump() for index in range(checked(cuda.cuDeviceGetCount()))]))
