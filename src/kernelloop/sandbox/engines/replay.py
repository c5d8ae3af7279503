"""The `replay` and `interpret` engines: the same plan on the same guarded buffers, with one launcher or the other."""

import contextlib
import functools
import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kernelloop.sandbox.engines import audit, clock
from kernelloop.sandbox.engines.arena import POISONS, Arena, first_damaged, typed
from kernelloop.sandbox.engines.base import Outcome, Tensors, TimedCall
from kernelloop.sandbox.engines.execute import Execution, scratch_slots
from kernelloop.sandbox.engines.launchers import Launcher
from kernelloop.sandbox.protocol import policy
from kernelloop.sandbox.protocol.ops import base_name
from kernelloop.sandbox.protocol.plan import Call, Launch, LaunchConfig, Plan, View
from kernelloop.sandbox.protocol.products import Product, products_of
from kernelloop.sandbox.record.tensors import copy_strided, span_bytes, spec_of
from kernelloop.sandbox.types import Refusal, Status, StepProfile

Place = tuple[Arena, dict[int, int]]
TUNING_RUNS = 3
LONG_PLAN, TIMED_REPEATS = 2048, 8
"""A plan with more steps is profiled outside a graph, and on only so many repeats of each step."""


def _last_uses(steps: Sequence[Call | Launch], outputs: Sequence[View]) -> list[list[int]]:
    """For each step, the storages that nothing needs after it."""
    last = {view.storage: place for place, step in enumerate(steps) for view in step.tensors}
    ending: list[list[int]] = [[] for _ in steps]
    for number in last.keys() - {view.storage for view in outputs}:
        ending[last[number]].append(number)
    return ending


class Replay:
    """Runs a plan."""

    def __init__(self, plan: Plan, blob: bytes, launcher: Launcher, device: torch.device, rule: str) -> None:
        self.plan, self.blob, self.launcher, self.device = plan, blob, launcher, device
        self.launches = len(plan.launches)
        self._needed, self._credit = audit.needed(plan, rule), audit.Credit.NONE
        self._fastest: dict[int, int] = {}
        self._shift = self._calls = 0
        self._poisons = itertools.cycle(POISONS[:2])
        self._held: Place | None = None
        self._last: Any = None
        self._times: list[float] = []
        self._slots: dict[tuple[bool, bool], tuple[list[int], dict[int, int]]] = {}
        self._ending = _last_uses(plan.forward, plan.outputs)

    def _place(self, roles: tuple[str, ...], poison: int, whole: bool = True) -> Place:
        numbers = [number for number, storage in enumerate(self.plan.storages) if storage.role in roles]
        arena = Arena([self.plan.storages[number].nbytes for number in numbers], self.device, poison, whole=whole)
        return arena, {number: slot for slot, number in enumerate(numbers)}

    def _fill(self, place: Place, values: Tensors, contiguous: bool = False) -> Tensors:
        """Copy in the inputs or the weights, and return the copies."""
        (arena, slots), copies = place, {}
        for number, slot in slots.items():
            storage = self.plan.storages[number]
            if storage.data and storage.nbytes:
                arena.slot(slot).copy_(torch.frombuffer(bytearray(storage.data.of(self.blob)), dtype=torch.uint8))
            elif storage.role in ("input", "weight"):
                value = values[storage.name].contiguous() if contiguous else values[storage.name]
                spec = spec_of(value)
                if span_bytes(spec) != storage.nbytes:
                    raise ValueError(f"the plan gives {storage.name} another size than the task does")
                copies[storage.name] = copy_strided(typed(arena.slot(slot), spec.dtype, spec.shape, spec.stride), value)
        return copies

    def _take(self, inputs: Tensors) -> tuple[Place, Tensors]:
        """Move the inputs between guard bands. The gaps in a sliced one hold poison."""
        given = self._place(("input",), POISONS[2], whole=not all(value.is_contiguous() for value in inputs.values()))
        copies = self._fill(given, inputs)
        inputs.clear()
        return given, copies

    def _scratch(self, steps: Sequence[Call | Launch], poison: int, direct: bool = False) -> Place:
        forward = steps is self.plan.forward
        if (forward, direct) not in self._slots:
            self._slots[forward, direct] = scratch_slots(self.plan, steps, self.plan.outputs if forward else (), direct)
        sizes, slots = self._slots[forward, direct]
        return Arena(sizes, self.device, poison), slots

    def load(self, weights: Tensors) -> None:
        self._held = None
        self._held = self._place(("weight", "constant", "kept"), next(self._poisons))
        self._fill(self._held, weights, contiguous=True)
        if self.plan.prepare:
            execution = Execution(self.plan, self.launcher, [self._held, self._scratch(self.plan.prepare, POISONS[0])])
            self._steps(execution, self.plan.prepare)
            self._check_guards(execution)

    def run(self, inputs: Tensors) -> Outcome:
        assert self._held
        given, copies = self._take(inputs)
        self._calls += 1
        poison = next(self._poisons)
        execution = Execution(self.plan, self.launcher, [self._held, given, self._scratch(self.plan.forward, poison)])
        watch = audit.Audit(execution, poison) if self._credit < self._needed else None
        self._steps(execution, self.plan.forward, watch)
        self._check_guards(execution)
        if watch:
            self._credit = max(self._credit, watch.of([view.storage for view in self.plan.outputs]))
        return Outcome([execution.tensor(view) for view in self.plan.outputs], copies)

    def _steps(
        self,
        execution: Execution,
        steps: Sequence[Call | Launch],
        watch: audit.Audit | None = None,
        readings: list[Any] | None = None,
    ) -> None:
        timed = self._timed_as if readings is not None else []
        ending = self._ending if steps is self.plan.forward else _last_uses(steps, ())
        for place, (step, done_with) in enumerate(zip(steps, ending, strict=True)):
            try:
                if readings is None or timed[place] != place:
                    self._step(execution, step, watch)
                else:
                    with clock.stopwatch(readings):
                        self._step(execution, step, watch)
            except (Refusal, torch.AcceleratorError):  # The second may come from any earlier kernel.
                raise
            except Exception as error:
                raise Refusal(Status.RUNTIME_ERROR, f"line {step.line}, {self._name(step)}: {error}") from error
            execution.release(done_with)

    @functools.cached_property
    def _timed_as(self) -> list[int]:
        """For each step, the place of the one whose time stands for it."""
        forms = self.plan.forward.forms
        if len(forms) <= LONG_PLAN:
            return [*range(len(forms))]
        timed: dict[int, list[int]] = defaultdict(list)
        found = []
        for place, form in enumerate(forms):
            if len(repeats := timed[id(form)]) < TIMED_REPEATS:
                repeats.append(place)
            found.append(repeats[-1])
        return found

    def _step(self, execution: Execution, step: Call | Launch, watch: audit.Audit | None) -> None:
        if isinstance(step, Call):
            execution.call(step)
            if watch:
                watch.call(step)
        elif watch:
            watch.launch(step, functools.partial(self._launch, execution, step))
        else:
            self._launch(execution, step)

    def _name(self, step: Call | Launch) -> str:
        if isinstance(step, Call):
            return f"aten.{base_name(step.op)}"
        return self.plan.kernels[step.configs[0].kernel].name

    def _config(self, step: Launch) -> LaunchConfig:
        return step.configs[(self._fastest.get(step.tuning, 0) + self._shift) % len(step.configs)]

    def _launch(self, execution: Execution, step: Launch) -> None:
        if len(step.configs) > 1 and step.tuning not in self._fastest:
            self._fastest[step.tuning] = self._tune(execution, step)
        execution.launch(step, self._config(step))

    def _tune(self, execution: Execution, step: Launch) -> int:
        """Try each configuration on the real buffers, as Triton does: what that spoils must be spoiled here too."""
        restored = [execution.tensor(step.tensors[ref.tensor]) for ref in step.restore_value]
        saved, timed = [tensor.clone() for tensor in restored], self.device.type == "cuda"
        times = []
        for config in step.configs:
            readings: list[Any] = []
            for _ in range(TUNING_RUNS if timed else 1):
                execution.zero(step, step.reset_to_zero)
                with clock.stopwatch(readings) if timed else contextlib.nullcontext():
                    execution.launch(step, config)
                for tensor, copy in zip(restored, saved, strict=True):
                    tensor.copy_(copy)
                if timed and len(readings) > 1 and min(clock.milliseconds(readings)) > 5:
                    break
            times.append(min(clock.milliseconds(readings)) if timed else 0)
        execution.zero(step, step.reset_to_zero)
        return times.index(min(times))

    def _check_guards(self, execution: Execution) -> None:
        if (damaged := first_damaged([arena for arena, _ in execution.places])) is None:
            return
        arena, slots = execution.places[damaged]
        slot, where = arena.damage()
        numbers = [number for number in slots if slots[number] == slot]
        names = [f"output {place}" for place, view in enumerate(self.plan.outputs) if view.storage in numbers]
        storages = map(self.plan.storages.__getitem__, numbers)
        names += [f"{storage.role} {storage.name}" for storage in storages if storage.name]
        raise Refusal(Status.WRONG, f"out of bounds: a kernel wrote {where} {names[0] if names else 'a buffer'}")

    def products(self) -> Iterator[Product]:
        return products_of(self.plan, self.blob)

    def hint(self) -> str:
        if self._calls > 1 or not self._fastest:
            return ""
        return (
            "Note that an autotuned kernel runs many times on its first call: it must not add to or overwrite what it "
            "reads, unless it sets `reset_to_zero` or `restore_value`."
        )

    def alternatives(self) -> list[str]:
        tuned = [step for step in self.plan.launches if len(step.configs) > 1]
        widest = max(tuned, key=lambda step: len(step.configs), default=None)
        if widest is None:
            return []
        count, best = len(widest.configs), self._fastest[widest.tuning]
        return [widest.configs[(best + shift) % count].label for shift in range(1, count)]

    def choose(self, alternative: int | None) -> None:
        self._shift = 0 if alternative is None else alternative + 1

    def finish(self) -> None:
        if self._credit < self._needed:
            raise Refusal(Status.FALLBACK, policy.ONLY_COPIES if self._credit else policy.NOT_FED)

    def timer(self, inputs: Tensors) -> TimedCall:
        assert self._held
        held, prepared = self._held[0], self._held[0].memory.clone()
        given, copies = self._take(inputs)
        scratch = self._scratch(self.plan.forward, POISONS[0], direct=True)

        def work(readings: list[Any] | None = None) -> Outcome:
            assert self._held
            execution = Execution(self.plan, self.launcher, [self._held, given, scratch])
            self._steps(execution, self.plan.forward, readings=readings)
            return Outcome([execution.tensor(view) for view in self.plan.outputs], copies)

        graph, self._last, self._times = clock.TimedGraph(work), work, []

        def call(fresh: Tensors) -> tuple[float, Outcome]:
            for name, copy in copies.items():
                copy_strided(copy, fresh[name])
            fresh.clear()
            if held.sizes:
                held.memory.copy_(prepared)
            scratch[0].refill()
            return graph.time(), graph.result

        return call

    def kernel_share(self) -> float | None:
        own = [isinstance(step, Launch) for step in self.plan.forward]
        return 1.0 if all(own) else statistics.fmean(own, self._step_times())

    def profile(self) -> list[StepProfile]:
        """In a long plan, the last repeat of a step that is timed holds the time of the later ones too."""
        totals: dict[int, float] = defaultdict(float)
        for place, time_ms in zip(self._timed_as, self._step_times(), strict=True):
            totals[place] += time_ms
        found = []
        for place, time_ms in totals.items():
            step = self.plan.forward[place]
            used = self.launcher.resources(self._config(step).kernel) if isinstance(step, Launch) else (None, None)
            nbytes = sum(self.plan.storages[number].nbytes for number in {view.storage for view in step.tensors})
            figures = {"time_ms": time_ms, "nbytes": nbytes, "registers": used[0], "spilled_bytes": used[1]}
            found.append(StepProfile.model_validate({"name": self._name(step), "line": step.line} | figures))
        return found

    def _step_times(self) -> list[float]:
        """Each step timed alone, on what the last timed call left in the buffers. A graph keeps the host out of it."""
        if not self._times:
            readings: list[Any] = []
            if len(self.plan.forward) <= LONG_PLAN:
                clock.TimedGraph(lambda: self._last(readings)).time()
            else:
                self._last(readings)
            times = dict(zip(sorted(set(self._timed_as)), clock.milliseconds(readings), strict=True))
            self._times = [times[place] for place in self._timed_as]
        return self._times

    def close(self) -> None:
        self._held = self._last = None
        self.launcher.close()
