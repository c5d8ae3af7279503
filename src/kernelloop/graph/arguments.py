"""The values that an op can be given, and their exact form in JSON."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

from pydantic import PlainSerializer, PlainValidator

MAX_TEXT = 1000
MAX_LIST = 100_000


@dataclass(frozen=True)
class Ref:
    """A tensor, by its name in the graph."""

    name: str


@dataclass(frozen=True)
class TorchName:
    """A dtype or a memory format, by its name in `torch`: `float16`, `channels_last`."""

    name: str


Number: TypeAlias = bool | int | float | complex
Argument: TypeAlias = Ref | TorchName | Number | str | tuple["Argument", ...] | None

# One object for every NaN, so that graphs that hold one compare equal.
_NOT_FINITE = {"inf": math.inf, "-inf": -math.inf, "nan": math.nan}


def refs(value: Argument) -> Iterator[Ref]:
    """The tensors in an argument, in order."""
    if isinstance(value, Ref):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from refs(item)


def map_refs(function: Callable[[Ref], Any], value: Argument) -> Any:
    if isinstance(value, tuple):
        return tuple(map_refs(function, item) for item in value)
    return function(value) if isinstance(value, Ref) else value


def to_json(value: Argument) -> Any:
    """What JSON has no form for becomes an object of one key: `{"ref": "t0"}`, `{"float": "-inf"}`."""
    match value:
        case Ref(name):
            return {"ref": name}
        case TorchName(name):
            return {"torch": name}
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case complex():
            return {"complex": [to_json(value.real), to_json(value.imag)]}
        case tuple():
            return [to_json(item) for item in value]
    return value


def checked(value: Any) -> Argument:
    """An argument, from itself or from its JSON. No op takes a list of lists."""
    if not isinstance(value, list | tuple):
        return _single(value)
    if len(value) > MAX_LIST:
        raise ValueError(f"a list has more than the limit of {MAX_LIST:,} items")
    return tuple(map(_single, value))


def _single(value: Any) -> Argument:
    match value:
        case None | bool() | complex():
            return value
        case int() if -(2**63) <= value < 2**64:
            return value
        case float():
            return math.nan if math.isnan(value) else value
        case str() if len(value) <= MAX_TEXT:
            return value
        case Ref(str(name)) | {"ref": str(name)}:
            return Ref(name)
        case TorchName(str(name)) | {"torch": str(name)} if name.isidentifier() and len(name) <= MAX_TEXT:
            return TorchName(name)
        case {"float": str(name)} if name in _NOT_FINITE:
            return _NOT_FINITE[name]
        case {"complex": [float() | {"float": _} as real, float() | {"float": _} as imaginary]}:
            parts = _single(real), _single(imaginary)
            if isinstance(parts[0], float) and isinstance(parts[1], float):
                return complex(parts[0], parts[1])
    raise ValueError(f"not an argument, or too large for one: a {type(value).__name__}")


StoredArgument = Annotated[Any, PlainValidator(checked), PlainSerializer(to_json, when_used="json")]
"""An `Argument` as the field of a record."""
