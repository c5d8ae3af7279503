"""Naming a back end to `torch.compile` without importing torch.

An installed package has an entry point for that. This serves a checkout that is only on the path.
"""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

REGISTRY = "torch._dynamo.backends.registry"


def register_backend(name: str, target: str) -> None:
    """`target` is `module:function`, and is imported when the back end is first used."""
    watcher = _RegistryWatcher(name, target)
    if REGISTRY in sys.modules:
        watcher.add_to(sys.modules[REGISTRY])
    else:
        sys.meta_path.insert(0, watcher)


class _RegistryWatcher:
    """An import hook that adds the back end once the registry has been imported."""

    def __init__(self, name: str, target: str) -> None:
        self._name, self._target, self._seen = name, target, False

    def add_to(self, registry: ModuleType) -> None:
        from importlib.metadata import EntryPoint

        registry._BACKENDS.setdefault(self._name, EntryPoint(self._name, self._target, "torch_dynamo_backends"))

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if fullname != REGISTRY or self._seen:
            return None
        self._seen = True
        spec: Any = importlib.util.find_spec(fullname)
        execute = spec.loader.exec_module

        def execute_and_add(module: ModuleType) -> None:
            execute(module)
            self.add_to(module)

        spec.loader.exec_module = execute_and_add
        return spec
