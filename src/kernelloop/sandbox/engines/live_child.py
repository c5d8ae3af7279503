"""The `live` engine, on the answer's side: a jailed process with a CUDA context of its own."""

import contextlib
import functools
import itertools
import os
import subprocess
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kernelloop.sandbox.check import tolerance
from kernelloop.sandbox.check.reference import KERNELBENCH_SEED
from kernelloop.sandbox.engines import clock
from kernelloop.sandbox.engines.arena import POISONS
from kernelloop.sandbox.engines.live_protocol import Exchange, Report
from kernelloop.sandbox.process.wire import Channel
from kernelloop.sandbox.protocol import messages
from kernelloop.sandbox.protocol.jobs import Assignment, Failure
from kernelloop.sandbox.protocol.plan import MAX_STEPS
from kernelloop.sandbox.record import source, triton_hooks
from kernelloop.sandbox.record.matching import fitted, match
from kernelloop.sandbox.record.stand_in import Redirect
from kernelloop.sandbox.record.tape import ALLOCATIONS, FILLS, Mode, does_work, is_composite, op_name, storage_key
from kernelloop.sandbox.record.tensors import (
    leaves,
    map_tensors,
    output_leaves,
    registration_order,
    torch_name,
    weights_of,
)
from kernelloop.sandbox.types import Refusal, Status

NEEDS_GPU = "the live engine needs a GPU to run it"


class Observer(Mode):
    """Lists PyTorch's ops, follows what the kernels touch, and poisons fresh memory."""

    active: "Observer | None" = None

    def __init__(self, poison: int) -> None:
        super().__init__()
        self.poison, self.launches = poison, 0
        self.calls: list[tuple[str, int]] = []
        self.touched: set[int] = set()

    @classmethod
    def launched(cls, arguments: Any) -> None:
        if cls.active is not None:
            cls.active.launches += 1
            cls.active.touched.update(map(storage_key, leaves([getattr(value, "base", value) for value in arguments])))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_composite(func):
            with self:
                return func.decompose(*args, **kwargs)
        result, given = func(*args, **kwargs), leaves((args, kwargs))
        if func._opname in ALLOCATIONS:
            result.untyped_storage().fill_(self.poison)
        if func.namespace != "aten":
            self.launched([*given, *leaves(result)])
        elif does_work(func, given, leaves(result)) and func._opname not in FILLS:
            self.calls.append((op_name(func), source.current_line()))
            fed = not self.touched.isdisjoint(map(storage_key, given))
            (self.touched.update if fed else self.touched.difference_update)(map(storage_key, leaves(result)))
        return result


class Session:
    def __init__(self, job: Assignment) -> None:
        self.job, self.gpu = job, job.settings.device == "cuda"
        self.device = torch.device("cuda" if self.gpu else "cpu")
        self.as_kernelbench = job.settings.protocol == "kernelbench"
        self.poisons = itertools.cycle(POISONS[:2])
        self.cls: type | None = None
        self.model: Any = None
        with Redirect("cpu"):
            source.seed_all(0)
            task = source.load("task", job.task)
            self.arguments = task.get_init_inputs()
        with torch.device("meta"), Redirect("meta"):
            self.template = list(task.get_inputs())

    def attach(self, fd: int) -> None:
        self.exchange = Exchange(self.job.info.trace, self.device, POISONS[2], fd)

    def load(self) -> Report:
        self.cls = self.cls or source.load_answer(self.job.answer)
        source.seed_all(KERNELBENCH_SEED)
        with registration_order() as order:
            self.model = self.cls(*self.arguments)
        if not isinstance(self.model, nn.Module):
            raise TypeError("ModelNew is not a torch.nn.Module")
        self.model.to(self.device).train(self.as_kernelbench)
        if self.as_kernelbench:  # It loads no weights, and counts on both constructors drawing the same numbers.
            return Report()
        own = weights_of(self.model, order)
        pairs, matching = match(self.job.info, own, self.job.by_order)
        for ours, theirs in pairs.items():
            own[ours].tensor.copy_(fitted(self.exchange.weights[theirs], own[ours].tensor))
        return Report(note=matching.note)

    def _forward(self) -> list[Tensor]:
        given = iter(self.exchange.inputs.values())
        return output_leaves(self.model(*map_tensors(lambda _: next(given), self.template)))

    def _hand_back(self, outputs: list[Tensor]) -> None:
        for slot, output in zip(self.exchange.outputs, outputs, strict=False):
            if slot.shape == output.shape:
                slot.copy_(output)

    def run(self) -> Report:
        with torch.inference_mode(), Observer(next(self.poisons)) as Observer.active:
            outputs, seen = self._forward(), Observer.active
        Observer.active = None
        self._settle()
        self._hand_back(outputs)
        return Report(
            outputs=tuple((torch_name(output.dtype), tuple(output.shape)) for output in outputs),
            calls=tuple(seen.calls[:MAX_STEPS]),
            launches=min(seen.launches, MAX_STEPS),
            fed=not seen.touched.isdisjoint(map(storage_key, outputs)),
        )

    def time(self, rehearsal: bool = False) -> Report:
        if not self.gpu:
            return Report()
        outputs = [torch.empty_like(slot) for slot in self.exchange.outputs] if rehearsal else []
        with torch.inference_mode():
            milliseconds = clock.wall(lambda: outputs.extend([] if rehearsal else self._forward()))
        self._settle()
        self._hand_back(outputs)
        return Report(milliseconds=milliseconds)

    def _settle(self) -> None:
        if self.gpu:
            torch.cuda.synchronize()

    def obey(self, order: str) -> Report:
        actions: dict[str, Callable[[], Report]] = {"load": self.load, "run": self.run, "time": self.time}
        try:
            with _blamed(), contextlib.nullcontext() if self.gpu else Redirect("cpu"):
                report = self.time(rehearsal=True) if order == "rehearse" else actions[order]()
                self._settle()
                return report
        except Refusal as refusal:
            return Report(failure=Failure.of(refusal))


def serve(channel: Channel) -> None:
    job = Assignment.model_validate_json(channel.receive().text)
    session = Session(job)
    _hook(session.gpu)
    session.attach(channel.receive(fds=1).fds[0])
    with torch.no_grad(), tolerance.libraries(job.info.trace.precision, session.as_kernelbench):
        while True:
            channel.send(session.obey(channel.receive().json()))


_failures: list[Refusal] = []


@contextlib.contextmanager
def _blamed() -> Iterator[None]:
    """A failed build or launch is final, even if the answer catches the error."""
    try:
        with source.blamed(Status.RUNTIME_ERROR):
            yield
    finally:
        if _failures:
            raise _failures[0]


def _fail(refusal: Refusal) -> None:
    _failures.append(refusal)
    raise refusal


def _hook(gpu: bool) -> None:
    from torch.utils import cpp_extension  # Not at the top: its import counts the GPUs.

    def launching(arguments: list[Any]) -> None:
        if not gpu:
            _fail(Refusal(Status.UNCHECKED, f"{NEEDS_GPU}; the interpret engine can check Triton without one"))
        Observer.launched(arguments)

    triton_hooks.watch_launches(launching, _fail)
    if not gpu:
        os.environ["TORCH_CUDA_ARCH_LIST"] = "9.0"
    cpp_extension.CUDA_HOME = os.environ.get("CUDA_HOME")
    cpp_extension.load_inline = functools.partial(_build, cpp_extension.load_inline, gpu)


def _build(load_inline: Any, gpu: bool, *args: Any, **kwargs: Any) -> Any:
    uses_cuda = bool(kwargs.get("cuda_sources") or (args[2:3] and args[2]))
    if uses_cuda and "CUDA_HOME" not in os.environ:
        _fail(Refusal(Status.UNSUPPORTED, "no engine can build CUDA C++ here: install nvcc, or set CUDA_HOME"))
    try:
        built = load_inline(*args, **kwargs | {"verbose": False, "build_directory": None})
    except (RuntimeError, ImportError, subprocess.SubprocessError) as error:
        words = messages.compiler_lines(str(error)) or str(error)[-600:]
        _fail(Refusal(Status.COMPILE_ERROR, f"{source.at_line(source.current_line())}{words}"))
    if uses_cuda and not gpu:
        _fail(Refusal(Status.UNCHECKED, f"it compiles, but {NEEDS_GPU}"))
    for name, function in list(vars(built).items()) if isinstance(built, types.ModuleType) else ():
        if isinstance(function, types.BuiltinFunctionType):
            setattr(built, name, functools.partial(_counted, function))
    return built


def _counted(function: Any, *args: Any, **kwargs: Any) -> Any:
    """A call into the answer's extension counts as one launch."""
    result = function(*args, **kwargs)
    Observer.launched(leaves((args, kwargs, result)))
    return result
