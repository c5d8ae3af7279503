"""The `live` engine, on the worker's side: the answer runs in another process, and only raw tensors come back."""

import statistics
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

import torch
from pydantic import ValidationError

from kernelloop.graph.trace import Trace
from kernelloop.sandbox.engines.arena import POISONS
from kernelloop.sandbox.engines.base import Outcome, Tensors, TimedCall
from kernelloop.sandbox.engines.live_protocol import Exchange, LiveReport, Order
from kernelloop.sandbox.process.wire import Broken, Channel
from kernelloop.sandbox.protocol import policy
from kernelloop.sandbox.protocol.jobs import NOT_STARTED, SILENT
from kernelloop.sandbox.protocol.products import Product
from kernelloop.sandbox.record.tensors import copy_strided
from kernelloop.sandbox.types import Policy, Refusal, Status, StepProfile

Away = Callable[[], AbstractContextManager[None]]
REHEARSALS = 9
SLACK_MS, SLACK = 0.25, 0.8
"""A reported time must be at least this share of what our own clock saw, less the round trip and these milliseconds."""


class Live:
    """Gives orders to the process that runs the answer, and believes as little of its reports as it can."""

    def __init__(self, channel: Channel, trace: Trace, device: torch.device, rule: Policy, away: Away) -> None:
        """`away` lets others use the GPU while the answer is being built."""
        self._channel, self._trace, self._device, self._rule, self._away = channel, trace, device, rule, away
        self._exchange: Exchange | None = None
        self._calls = self.launches = 0
        self._round_trip = 0.0
        self._note = ""
        self._products: tuple[Product, ...] = ()

    def _connect(self) -> Exchange:
        if self._exchange is None:
            self._exchange = Exchange(self._trace, self._device, POISONS[2])
            try:
                self._channel.send("attach", fds=[self._exchange.memory.fd])
                self._round_trip = statistics.median(self._ask("rehearse")[1] for _ in range(REHEARSALS))
            except (Broken, Refusal) as error:  # None of the answer has run yet.
                raise Refusal(Status.JUDGE_ERROR, f"{NOT_STARTED}: {error}") from None
            with self._away():
                self._ask("load")
        return self._exchange

    def _ask(self, order: Order) -> tuple[LiveReport, float]:
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        try:
            self._channel.send(order)
            message = self._channel.receive()
            elapsed = 1000 * (time.perf_counter() - start)
            report = LiveReport.model_validate_json(message.text)
        except (Broken, ValidationError):
            raise Refusal(Status.RUNTIME_ERROR, SILENT) from None
        if report.failure:
            on_trust = report.failure.status is Status.UNCHECKED and self._device.type == "cpu"
            raise report.failure.refusal(trusted=on_trust)
        return report, elapsed

    def load(self, weights: Tensors) -> None:
        for name, slot in self._connect().weights.items():
            slot.copy_(weights[name])
        self._note = self._ask("load")[0].note
        self._calls = 0

    def _call(self, order: Order, inputs: Tensors) -> tuple[LiveReport, float, Outcome]:
        exchange = self._connect()
        for name, slot in exchange.inputs.items():
            copy_strided(slot, inputs[name])
        inputs.clear()
        report, elapsed = self._ask(order)
        # Read at once, into our own memory: the other process can go on writing.
        outputs = [slot.clone() for slot in exchange.outputs]
        if bool(exchange.arena.damaged()):
            raise Refusal(Status.WRONG, f"out of bounds: the answer wrote {exchange.arena.damage()[1]} an input")
        return report, elapsed, Outcome(outputs, exchange.inputs)

    def run(self, inputs: Tensors) -> Outcome:
        report, _, outcome = self._call("run", inputs)
        self._calls += 1
        self._products = report.products
        if self._calls > 1:  # The first may prepare weights.
            policy.check_calls(report.calls, report.launches, self._trace, self._rule)
            if not report.fed:
                raise Refusal(Status.FALLBACK, policy.NOT_FED)
            self.launches = report.launches
        if list(report.outputs) != [(spec.dtype, spec.shape) for spec in self._trace.outputs]:
            shells = [torch.empty(shape, dtype=getattr(torch, dtype), device="meta") for dtype, shape in report.outputs]
            return Outcome(shells, outcome.inputs)
        return outcome

    def products(self) -> Iterable[Product]:
        return self._products

    def hint(self) -> str:
        return self._note

    def alternatives(self) -> list[str]:
        return []

    def choose(self, alternative: int | None) -> None:
        """Triton's own autotuner has chosen."""

    def finish(self) -> None:
        """The policy was checked call by call."""

    def timer(self, inputs: Tensors) -> TimedCall:
        def call(fresh: Tensors) -> tuple[float, Outcome]:
            report, elapsed, outcome = self._call("time", fresh)
            return max(report.milliseconds, SLACK * (elapsed - self._round_trip) - SLACK_MS, 1e-3), outcome

        inputs.clear()
        return call

    def kernel_share(self) -> float | None:
        return None

    def profile(self) -> list[StepProfile]:
        return []

    def close(self) -> None:
        self._channel.close()
        if self._exchange is not None:
            self._exchange.memory.close()
            self._exchange = None
