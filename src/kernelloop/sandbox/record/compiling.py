"""Shortcuts through Triton's compiler that leave its output as it is."""

import contextlib
import functools
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import triton
from triton._C.libtriton import ir, llvm
from triton.runtime.cache import CacheManager

COMMON_MATH = """
    ceilf cosf erff exp2f expf expm1f fabsf fast_expf fast_tanhf floorf fmaf
    log1pf log2f logf powf rsqrtf sinf sqrtf tanhf
""".split()  # noqa: SIM905
HUGE_PAGES = "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=16777216"
"""For ptxas, which otherwise spends a quarter of its time on page faults."""
_link = llvm.link_extern_libs


class PrivateCache(CacheManager):
    """Triton's cache for one process. With no other writer, it needs no temporary folders or index files."""

    _groups: ClassVar[dict[tuple[str, str], dict[str, str]]] = {}

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        self._key = key

    def _path(self, filename: str) -> Path:
        return Path(triton.knobs.cache.dir, f"{self._key}-{filename}")

    def get_file(self, filename: str) -> str | None:
        return str(self._path(filename)) if self._path(filename).exists() else None

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        path = self._path(filename)
        path.write_bytes(data if isinstance(data, bytes) else str(data).encode())
        return str(path)

    def get_group(self, filename: str) -> dict[str, str] | None:
        return self._groups.get((self._key, filename))

    def put_group(self, filename: str, group: dict[str, str]) -> None:
        self._groups[self._key, filename] = group


@functools.cache
def _common_math(libdevice: str) -> str:
    """The usual float32 functions of libdevice, as LLVM text: what the linker takes for a module that declares them."""
    mlir, context = ir.context(), llvm.context()
    ir.load_dialects(mlir)
    with tempfile.NamedTemporaryFile("w", suffix=".mlir", dir=triton.knobs.cache.dir) as file:
        print(*[f"llvm.func @__nv_{name}()" for name in COMMON_MATH], file=file, flush=True)
        module = llvm.to_module(ir.parse_mlir_module(file.name, mlir), context)
    _link(module, [libdevice])
    return re.sub(r"^define internal (?=.*@__nv_)", "define ", str(module), flags=re.MULTILINE)


def _link_less(module: Any, paths: list[str]) -> None:
    """Link a small part of libdevice if that will do. Reading all of it takes longer than the rest of LLVM's work."""
    needed = set(re.findall(r"^declare .*?@(?!llvm\.)(?:__nv_)?([\w.]+)", str(module), flags=re.MULTILINE))
    if len(paths) == 1 and paths[0].endswith("/libdevice.10.bc") and needed <= set(COMMON_MATH):
        part = Path(triton.knobs.cache.dir, "libdevice.ll")
        part.write_text(_common_math(paths[0]))
        paths = [str(part)]
    _link(module, paths)


@contextlib.contextmanager
def shortcuts() -> Iterator[None]:
    Path(triton.knobs.cache.dir).mkdir(exist_ok=True)
    triton.knobs.cache.manager_class, llvm.link_extern_libs = PrivateCache, _link_less
    os.environ["GLIBC_TUNABLES"] = HUGE_PAGES
    try:
        yield
    finally:
        del triton.knobs.cache.manager_class
        llvm.link_extern_libs = _link
        os.environ.pop("GLIBC_TUNABLES", None)
        PrivateCache._groups.clear()
