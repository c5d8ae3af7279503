"""A graph as a few bytes: how it leaves the jail, waits in the judge's cache, and is stored in a row."""

import zlib

from pydantic import ValidationError

from kernelloop.core.errors import explain
from kernelloop.core.record import Record
from kernelloop.graph.arguments import MAX_TEXT
from kernelloop.graph.types import Graph

MAX_BYTES = 32 << 20
_TOO_LARGE = f"its graph takes more than the limit of {MAX_BYTES >> 20} MiB as JSON"


class _Packed(Record):
    """A graph, or why there is none."""

    graph: Graph | None = None
    reason: str = ""


def pack(found: Graph | str) -> bytes:
    """Compressed JSON of a graph, or of the reason why a task has none."""
    packed = _Packed(reason=found) if isinstance(found, str) else _Packed.model_construct(graph=found)
    text = packed.model_dump_json(exclude_defaults=True).encode()
    return zlib.compress(text) if len(text) <= MAX_BYTES else pack(_TOO_LARGE)


def unpack(data: bytes) -> Graph | str:
    """Whatever the bytes, a valid graph or the reason why there is none."""
    try:
        text = zlib.decompressobj().decompress(data, MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            return _TOO_LARGE
        packed = _Packed.model_validate_json(text)
    except zlib.error:
        return "its graph is damaged"
    except ValidationError as error:
        return f"its graph is not valid: {explain(error)}"[:MAX_TEXT]
    return packed.graph or packed.reason[:MAX_TEXT] or "its graph is missing"
