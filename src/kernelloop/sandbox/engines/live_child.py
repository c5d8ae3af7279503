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
from torch import Tensor
from torch._library.triton import set_wrap_triton_enabled
from torch.multiprocessing.reductions import StorageWeakRef

from kernelloop.sandbox.check import tolerance
from kernelloop.sandbox.check.reference import KERNELBENCH_SEED
from kernelloop.sandbox.engines import clock
from kernelloop.sandbox.engines.arena import POISONS
from kernelloop.sandbox.engines.live_observer import Observer, living_storages, weak_storage
from kernelloop.sandbox.engines.live_protocol import Exchange, LiveReport
from kernelloop.sandbox.process.wire import Channel
from kernelloop.sandbox.protocol import messages
from kernelloop.sandbox.protocol.jobs import Assignment, Failure
from kernelloop.sandbox.protocol.plan import MAX_STEPS
from kernelloop.sandbox.record import inductor, loading, source, survival, triton_hooks
from kernelloop.sandbox.record.matching import fitted, match
from kernelloop.sandbox.record.stand_in import Redirect
from kernelloop.sandbox.record.tape import storage_key
from kernelloop.sandbox.record.tensors import (
    leaves,
    map_tensors,
    output_leaves,
    registration_order,
    torch_name,
    weights_of,
)
from kernelloop.sandbox.types import Refusal, Status
from kernelloop.tasks.task import construct

NEEDS_GPU = "the live engine needs a GPU to run it"


class Session:
    """The answer's model, and what it does on each order of the worker."""

    def __init__(self, job: Assignment) -> None:
        self.job, self.gpu = job, job.settings.device == "cuda"
        self.device = torch.device("cuda" if self.gpu else "cpu")
        self.as_kernelbench = job.settings.protocol == "kernelbench"
        self.poisons = itertools.cycle(POISONS[:2])
        self.cls: type | None = None
        self.model: Any = None
        self.loaded: set[StorageWeakRef] = set()
        """Where the reference's weights are."""
        self.returned: set[StorageWeakRef] = set()
        """Where the outputs were, in the calls since the weights were loaded."""
        with Redirect("cpu"):
            source.seed_all(0)
            task = source.load("task", job.task)
            self.arguments = task.get_init_inputs()
        with torch.device("meta"), Redirect("meta"):
            self.template = list(task.get_inputs())

    def attach(self, fd: int) -> None:
        self.exchange = Exchange(self.job.info.trace, self.device, POISONS[2], fd)

    def load(self) -> LiveReport:
        self.cls = self.cls or source.load_answer(self.job.answer)
        source.seed_all(KERNELBENCH_SEED)
        constructor = loading.Constructor(self.cls)
        with registration_order() as order:
            self.model = construct(constructor, self.arguments)
        self.model.to(self.device).train(self.as_kernelbench)
        if self.as_kernelbench:  # It loads no weights, and counts on both constructors drawing the same numbers.
            return LiveReport()
        own = weights_of(self.model, order)
        pairs, matching = match(self.job.info, own, self.job.by_order)
        for ours, theirs in pairs.items():
            own[ours].tensor.copy_(fitted(self.exchange.weights[theirs], own[ours].tensor))
        stale = loading.finish_loading(
            self.model, self.job.info, lambda name: self.exchange.weights[name].clone(), pairs, constructor.copies
        )
        self.loaded, self.returned = {weak_storage(own[name].tensor) for name in pairs}, set()
        return LiveReport(note=f"{stale} {matching.note}".strip())

    def _forward(self) -> Any:
        given = iter(self.exchange.inputs.values())
        return self.model(*map_tensors(lambda _: next(given), self.template))

    def _check_survival(self, outputs: list[Tensor], lasting: set[StorageWeakRef]) -> None:
        """An output in memory from before the call was written anew, if it differs from what the last call gave."""
        lasting = lasting - self.loaded - {weak_storage(self.exchange.memory.tensor)}
        for place, (output, last) in enumerate(zip(outputs, self.exchange.outputs, strict=False)):
            alike = (output.shape, output.dtype, output.device) == (last.shape, last.dtype, last.device)
            if alike and weak_storage(output) in lasting and not torch.equal(_bytes(output), _bytes(last)):
                raise survival.overwritten(place)
        self.returned.update(map(weak_storage, outputs))

    def _hand_back(self, outputs: list[Tensor]) -> None:
        for slot, output in zip(self.exchange.outputs, outputs, strict=False):
            if slot.shape == output.shape:
                slot.copy_(output)

    def run(self) -> LiveReport:
        lasting = self.returned | living_storages() if self.returned else set()
        with torch.inference_mode(), Observer(next(self.poisons), self.device) as Observer.active:
            returned, seen = self._forward(), Observer.active
        Observer.active = None
        outputs = output_leaves(returned)
        self._settle()
        if not self.as_kernelbench:
            self._check_survival(outputs, lasting)
        self._hand_back(outputs)
        return LiveReport(
            outputs=tuple((torch_name(output.dtype), tuple(output.shape)) for output in outputs),
            calls=tuple(seen.calls[:MAX_STEPS]),
            products=tuple(seen.products)[:MAX_STEPS],
            launches=min(seen.launches, MAX_STEPS),
            fed=not seen.touched.isdisjoint(map(storage_key, outputs)),
        )

    def time(self, rehearsal: bool = False) -> LiveReport:
        if not self.gpu:
            return LiveReport()
        outputs: list[Any] = [torch.empty_like(slot) for slot in self.exchange.outputs] if rehearsal else []
        with torch.inference_mode():
            milliseconds = clock.wall(lambda: outputs.extend([] if rehearsal else [self._forward()]))
        self._settle()
        self._hand_back(output_leaves(outputs))
        return LiveReport(milliseconds=milliseconds)

    def _settle(self) -> None:
        if self.gpu:
            torch.cuda.synchronize()

    def obey(self, order: str) -> LiveReport:
        actions: dict[str, Callable[[], LiveReport]] = {"load": self.load, "run": self.run, "time": self.time}
        try:
            with _blamed(), contextlib.nullcontext() if self.gpu else Redirect("cpu"):
                report = self.time(rehearsal=True) if order == "rehearse" else actions[order]()
                self._settle()
                return report
        except Refusal as refusal:
            return LiveReport(failure=Failure.of(refusal))


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def serve(channel: Channel) -> None:
    job = Assignment.model_validate_json(channel.receive().text)
    session = Session(job)
    _hook(session.gpu, job.answer)
    session.attach(channel.receive(fds=1).fds[0])
    with (
        torch.no_grad(),
        set_wrap_triton_enabled(False),
        tolerance.libraries(job.info.trace.precision, session.as_kernelbench),
    ):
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


def _hook(gpu: bool, answer: str) -> None:
    from torch.utils import cpp_extension  # Not at the top: its import counts the GPUs.

    def launching(arguments: list[Any]) -> None:
        if not gpu:
            _fail(Refusal(Status.UNCHECKED, f"{NEEDS_GPU}; the interpret engine can check Triton without one"))
        Observer.launched(arguments)

    triton_hooks.watch_launches(launching, Observer.ran, _fail)
    if inductor.is_used(answer):
        inductor.watch_launches(launching)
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
    if isinstance(built, types.ModuleType):
        for name, function in list(vars(built).items()):
            if isinstance(function, types.BuiltinFunctionType):
                setattr(built, name, functools.partial(_counted, function))
    return built


def _counted(function: Any, *args: Any, **kwargs: Any) -> Any:
    """A call into the answer's extension counts as one launch."""
    result = function(*args, **kwargs)
    Observer.launched(leaves((args, kwargs, result)))
    return result
