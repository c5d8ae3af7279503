"""YAML files as typed configuration, with `key.sub=value` overrides."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from kernelloop.core.errors import UserError, explain
from kernelloop.core.files import read_text

Config = TypeVar("Config", bound=BaseModel)

MAX_CONFIG_BYTES = 100_000
MAX_VALUES = 100_000


def load_config(model: type[Config], path: str | Path, overrides: Iterable[str] = ()) -> Config:
    """The file at `path`, with overrides such as `sft.learning_rate=1e-4`, as a `model`."""
    return validate(model, override(read_yaml(path), overrides), str(path))


def read_yaml(path: str | Path) -> dict[str, Any]:
    """A YAML file whose top level is a mapping. An empty file is an empty one."""
    values = _parse(read_text(path, MAX_CONFIG_BYTES), str(path))
    if not isinstance(values, dict | None):
        raise UserError(f"{path}: expected lines of the form 'key: value'")
    return values or {}


def override(values: Mapping[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    """A copy of `values` with each `key.sub=value` set. The value is read as YAML."""
    result = dict(values)
    for item in overrides:
        dotted, equals, text = item.partition("=")
        keys = dotted.strip().split(".")
        if not equals or not all(keys):
            raise UserError(f"'{item}' is not of the form key=value")
        section = result
        for key in keys[:-1]:
            if not isinstance(section.get(key), dict | None):
                raise UserError(f"cannot set {dotted}: '{key}' has no keys under it")
            section[key] = dict(section.get(key) or {})
            section = section[key]
        section[keys[-1]] = _parse(text, f"the value of {dotted}")
    return result


def validate(model: type[Config], values: Mapping[str, Any], source: str) -> Config:
    """`values` as a `model`, or one line that names `source` and the key at fault."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise UserError(f"{source}: {explain(error)}") from None


class _Loader(yaml.SafeLoader):
    """Reads `1e-4` as a number, leaves `no` and dates as text, and refuses a key that is given twice."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key must be a name", problem_mark=key.start_mark)
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return node


# PyYAML follows YAML 1.1, where `save_strategy: no` is a boolean and `1e-4` is text. These are YAML 1.2's rules.
_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if not tag.endswith((":bool", ":timestamp", ":int"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver("tag:yaml.org,2002:bool", re.compile(r"(?i)^(true|false)$"), "tTfF")
_Loader.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"^[-+]?(0|[1-9](_?\d)*)$"), "-+0123456789")
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def _parse(text: str, source: str) -> Any:
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # Text copied from a web page has them.
    try:
        loader = _Loader(text)
        node = loader.get_single_node()
        if node is None:
            return None
        _check_size(node, source)
        return loader.construct_document(node)
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark and "\n" in text else ""
        tabs = error.problem is not None and r"'\t'" in error.problem
        raise UserError(f"{source}{where}: {'use spaces, not tabs' if tabs else error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{source}: not YAML ({str(error).splitlines()[0]})") from None


def _check_size(root: yaml.Node, source: str) -> None:
    """Aliases let a small file stand for a huge or endless one."""
    waiting, count = [root], 0
    while waiting:
        node = waiting.pop()
        if isinstance(node, yaml.CollectionNode):
            count += len(node.value)
            waiting += [item[1] if isinstance(item, tuple) else item for item in node.value]
        if count > MAX_VALUES:
            raise UserError(f"{source} holds more than the limit of {MAX_VALUES:,} values")
