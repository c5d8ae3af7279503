"""Bytes that two processes can both address, handed over as a file descriptor: on the GPU if there is one."""

import mmap
import os
from types import SimpleNamespace
from typing import Any

import torch

from kernelloop.sandbox.engines.driver import checked, cuda

GRANULE = 2 << 20


class SharedMemory:
    """Bytes on a device that two processes map, through a file descriptor."""

    def __init__(self, size: int, device: torch.device, fd: int | None = None) -> None:
        """Make it, or with `fd`, attach to it."""
        self._size, self._address = -(-size // GRANULE) * GRANULE, None
        if device.type == "cuda":
            self.fd, self.tensor = self._on_gpu(fd)
            return
        if fd is None:
            name = f"shared-{os.urandom(8).hex()}"
            fd = os.open(name, os.O_CREAT | os.O_RDWR, 0o600)
            os.unlink(name)  # noqa: PTH108
            os.ftruncate(fd, self._size)
        self.fd, self.tensor = fd, torch.frombuffer(mmap.mmap(fd, self._size), dtype=torch.uint8)

    def _on_gpu(self, fd: int | None) -> tuple[int, torch.Tensor]:
        torch.cuda.synchronize()
        as_fd = cuda.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        properties, access = cuda.CUmemAllocationProp(), cuda.CUmemAccessDesc()
        properties.type, properties.requestedHandleTypes = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED, as_fd
        properties.location.type = access.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        if fd is None:
            handle = checked(cuda.cuMemCreate(self._size, properties, 0))
            fd = int(checked(cuda.cuMemExportToShareableHandle(handle, as_fd, 0)))
        else:
            handle = checked(cuda.cuMemImportFromShareableHandle(fd, as_fd))
        self._address = checked(cuda.cuMemAddressReserve(self._size, 0, 0, 0))
        checked(cuda.cuMemMap(self._address, self._size, 0, handle, 0))
        checked(cuda.cuMemRelease(handle))
        checked(cuda.cuMemSetAccess(self._address, self._size, [access], 1))
        interface: Any = {"shape": (self._size,), "typestr": "|u1", "data": (int(self._address), False), "version": 3}
        return fd, torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")

    def close(self) -> None:
        """No view of `tensor` may be used after this."""
        os.close(self.fd)
        if self._address is not None:
            cuda.cuCtxSynchronize()
            cuda.cuMemUnmap(self._address, self._size)
            cuda.cuMemAddressFree(self._address, self._size)
