"""The CUDA driver's own interface, with errors as exceptions."""

from typing import Any

from cuda.bindings import driver as cuda

__all__ = ["DriverError", "checked", "cuda"]


class DriverError(RuntimeError):
    """A call of the CUDA driver failed."""


def checked(returned: tuple[Any, ...]) -> Any:
    """The result of a driver call, which comes after its status."""
    status, *results = returned
    if status != cuda.CUresult.CUDA_SUCCESS:
        words = cuda.cuGetErrorString(status)[1] or b"unknown error"
        raise DriverError(f"CUDA error: {words.decode()}")
    return results[0] if results else None
