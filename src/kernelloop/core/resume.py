"""The guard that keeps a run from continuing under other settings than it began with."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from kernelloop.core.errors import UserError

Keys = Mapping[str, Any]
"""Settings by name, as pydantic's `exclude` takes them: True for a whole key, or the `Keys` of its section."""


class Change(NamedTuple):
    """A setting that differs from the saved one, with both values as a message shows them."""

    key: str
    was: str
    now: str

    def __str__(self) -> str:
        return f"{self.key} was {self.was} and is now {self.now}"


def guard(saved: Any, now: Any, refusal: Callable[[Change], str], may_change: Keys | None = None) -> None:
    """Raise `refusal`'s message if `now`, a model or a mapping of models, differs from the JSON that was `saved`.

    A key that the saved settings lack has its default. So a new key needs no entry anywhere, as long as its default
    is what the code did before the key existed.
    """
    for change in changes(saved, now, may_change):
        raise UserError(refusal(change))


def changes(saved: Any, now: Any, may_change: Keys | None = None) -> Iterator[Change]:
    """Every difference that `guard` would refuse."""
    return _changes(saved, now, may_change or {}, "")


def _changes(saved: Any, now: Any, may_change: Keys, key: str) -> Iterator[Change]:
    if isinstance(now, BaseModel) and isinstance(saved, Mapping):
        saved, now = {**_defaults(type(now)), **saved}, dict(now)
    sections = isinstance(now, tuple | list) and any(isinstance(item, BaseModel) for item in now)
    if sections and isinstance(saved, list) and len(now) == len(saved):
        for index, (old, new) in enumerate(zip(saved, now, strict=True)):
            yield from _changes(old, new, {}, f"{key}.{index}")
    elif isinstance(now, Mapping) and isinstance(saved, Mapping):
        for name in sorted({*saved, *now}):
            if (inner := may_change.get(name, {})) is not True:
                yield from _changes(saved.get(name), now.get(name), inner, f"{key}.{name}")
    elif saved != (now := to_jsonable_python(now)):
        yield Change(key.lstrip("."), _shown(saved), _shown(now))


def _defaults(model: type[BaseModel]) -> dict[str, Any]:
    optional = {name: field for name, field in model.model_fields.items() if not field.is_required()}
    return {name: to_jsonable_python(field.get_default(call_default_factory=True)) for name, field in optional.items()}


def _shown(value: Any) -> str:
    return "unset" if value is None else json.dumps(value).removesuffix(".0")[:60]
