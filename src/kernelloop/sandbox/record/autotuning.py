"""Noting an autotuned launch with all of its configurations, for the worker to choose among."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelloop.sandbox.protocol.plan import MAX_CONFIGS, Call, Launch, LaunchConfig, TensorArg
from kernelloop.sandbox.record.launch_errors import SKIPPED_BY_AUTOTUNE, launch_failure
from kernelloop.sandbox.record.source import at_line, current_line
from kernelloop.sandbox.record.steps import NotedStep
from kernelloop.sandbox.record.tape import Tape
from kernelloop.sandbox.types import Status


class Autotuning:
    """Stands in for an autotuner's `run`."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.trying = False
        """Whether a configuration is being launched, which may fail without failing the answer."""
        self._tunings: dict[Hashable, int] = {}
        self._failed: set[tuple[int, str]] = set()
        self._labels: dict[int, tuple[Any, str]] = {}
        self._forms: dict[tuple[Any, ...], Launch] = {}

    def run(self, tuner: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """In the place of Triton's `Autotuner.run`."""
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        named = tuner.nargs | kwargs
        key = [named[name] for name in tuner.keys if name in named]
        with torch._C.DisableTorchFunction():
            key += [value.dtype for value in named.values() if hasattr(value, "dtype")]
        configs = tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs
        if len(configs) > 1 and (tuner.user_defined_pre_hook or tuner.user_defined_post_hook):
            self.tape.unsupported("gives `triton.autotune` a hook of its own")

        def launch(config: Any) -> Any:
            if conflicts := kwargs.keys() & config.kwargs.keys():
                twice = f"{', '.join(sorted(conflicts))} is set both by the call and by `triton.autotune`"
                self.tape.fail(Status.RUNTIME_ERROR, at_line(current_line()) + twice)
            if config.pre_hook:
                config.pre_hook(named | config.all_kwargs())
            kernel = tuner.fn.run(*args, **kwargs, **config.all_kwargs())
            tuner.best_config = config
            return kernel

        return self.note(
            (tuner.base_fn.__code__, repr(key)),
            [(config, functools.partial(launch, config)) for config in configs],
            zero=[named[name] for name in tuner.reset_to_zero],
            restore=[named[name] for name in tuner.restore_value],
            warmup=bool(kwargs.get("warmup")),
        )

    def note(
        self,
        key: Hashable,
        launches: Sequence[tuple[Any, Callable[[], Any]]],
        zero: list[Tensor],
        restore: list[Tensor],
        warmup: bool = False,
    ) -> Any:
        """Launch each configuration, and note them as one step. Steps with equal keys share one choice."""
        tuning = self._tunings.setdefault(key, len(self._tunings) + 1)
        recorded: list[tuple[str, list[NotedStep]]] = []
        steps, problem, result = self.tape.steps, None, None
        for config, launch in launches:
            label = self._label(config)
            if len(recorded) == MAX_CONFIGS or (tuning, label) in self._failed:
                continue
            self.tape.steps, self.trying = [], True
            try:
                result = launch()
                if not warmup:
                    recorded.append((label, self.tape.steps))
            except SKIPPED_BY_AUTOTUNE as error:
                self._failed.add((tuning, label))
                problem = launch_failure(error)
            finally:
                self.tape.steps, self.trying = steps, False
        if recorded:
            self._merge(recorded, tuning, zero, restore)
        elif problem:
            self.tape.fail(problem.status, problem.message)
        return result

    def _label(self, config: Any) -> str:
        if id(config) not in self._labels:
            self._labels[id(config)] = config, str(config)  # Held, so that its id stays its own.
        return self._labels[id(config)][1]

    def _merge(self, recorded: list[tuple[str, list[NotedStep]]], tuning: int, zero: Any, restore: Any) -> None:
        """Note the configurations' steps as one launch, with their tensors numbered together."""
        operands, parts = self.tape.operands(), []
        for label, (*hook, launch) in recorded:
            zeroes = all(isinstance(step.form, Call) and step.form.op == "zero_.default" for step in hook)
            if not isinstance(launch.form, Launch) or not zeroes:
                self.tape.unsupported("has a `pre_hook` that does more than `zero_()`")
            indices, zeroed = [*map(operands.add, launch.views)], [operands.add(step.views[0]) for step in hook]
            parts.append((launch.form.configs[0], label, tuple(indices), tuple(zeroed)))
        zero, restore = tuple(map(operands.index, zero)), tuple(map(operands.index, restore))
        key = (tuning, zero, restore, *[(id(config), *rest) for config, *rest in parts])
        if key not in self._forms:
            self._forms[key] = Launch(
                configs=tuple(_renumbered(*part) for part in parts),
                tuning=tuning,
                reset_to_zero=_refs(zero),
                restore_value=_refs(restore),
                tensors=(),
            )
        self.tape.add(self._forms[key], operands)


def _renumbered(config: LaunchConfig, label: str, indices: tuple[int, ...], zeroed: tuple[int, ...]) -> LaunchConfig:
    params = tuple(
        param.model_copy(update={"tensor": indices[param.tensor]}) if isinstance(param, TensorArg) else param
        for param in config.params
    )
    return config.model_copy(update={"params": params, "zeroed": _refs(zeroed), "label": label[:300]})


def _refs(indices: tuple[int, ...]) -> tuple[TensorArg, ...]:
    return tuple(TensorArg(tensor=index) for index in indices)
