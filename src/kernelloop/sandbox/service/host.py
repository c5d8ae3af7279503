"""One judge for many clients: a bounded queue, and workers for each choice of settings."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from kernelloop.core.errors import JudgeOutage, UserError
from kernelloop.sandbox.backend import Backend
from kernelloop.sandbox.service.protocol import Description, Refused
from kernelloop.sandbox.settings import ASKABLE, is_model
from kernelloop.sandbox.types import Settings

Work = Callable[[Backend], Any]
MAX_VARIANTS = 3
"""Beside the judge's own settings. Each has GPU workers of its own, with their memory."""
_CLIENTS_OWN = {"url", "outage_seconds"}


class _Variant:
    """A back end for one choice of settings, with its threads and a count of its open requests."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.threads, self.open = backend, ThreadPoolExecutor(backend.threads), 0

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        self.backend.close()


class Host:
    """Takes the work of all clients, and hands each piece to a back end with the settings that it asks for."""

    def __init__(self, backend: Backend, queue: int) -> None:
        self.backend, self.queue, self.open, self.stopping = backend, queue, 0, False
        self._own = _Variant(backend)
        self._variants: OrderedDict[str, _Variant] = OrderedDict()
        self._lock = threading.RLock()
        self._fit = functools.lru_cache(256)(lambda changes: backend.fit(dict(changes)))

    def close(self) -> None:
        """Leaves the back end that it was given open."""
        with self._lock:
            self.stopping = True
            variants, self._variants = self._variants.values(), OrderedDict()
        self._own.threads.shutdown(wait=False, cancel_futures=True)
        for variant in variants:
            threading.Thread(target=variant.close, daemon=True).start()

    def fit(self, asked: Settings) -> Settings:
        """The settings that a request is judged with. All that it names is honoured or refused."""
        own, values = self.backend.settings, asked.model_dump(exclude_unset=True, exclude_none=True)
        for name, value in values.items():
            if name in _CLIENTS_OWN:
                raise Refused(400, f"settings.{name}: this is for the client alone")
            if name not in ASKABLE | {"gpu_model"} and value != getattr(own, name):
                raise Refused(409, f"settings.{name}: this judge has {getattr(own, name)}, and no client can change it")
        changes = tuple(sorted((name, value) for name, value in values.items() if name in ASKABLE))
        try:
            fitted = own if all(getattr(own, name) == value for name, value in changes) else self._fit(changes)
        except JudgeOutage as outage:
            raise Refused(503, str(outage)) from None
        except UserError as error:
            raise Refused(409, f"settings: {error}") from None
        if not is_model(gpu := self._gpu(fitted), asked.gpu_model):
            raise Refused(409, f"settings.gpu_model: this judge has {gpu or 'no GPU'}")
        return fitted

    def describe(self, asked: Settings) -> Description:
        fitted = self.fit(asked)
        shown = Settings(**fitted.model_dump(exclude=_CLIENTS_OWN))
        threads = min(self.backend.threads, self.queue)
        return Description(settings=shown, gpu=self._gpu(fitted), target=self.backend.target, threads=threads)

    def submit(self, works: Sequence[tuple[Settings, Work]]) -> list[Future[Any]]:
        """Takes all of them or none."""
        if len(works) > self.queue:
            raise Refused(413, f"body: {len(works):,} answers are more than the queue's limit of {self.queue:,}")
        fitted = [self.fit(asked) for asked, _ in works]
        keys = [settings.model_dump_json() for settings in fitted]
        with self._lock:
            self.check_running()
            if self.open + len(works) > self.queue:
                raise Refused(429, f"the queue holds {self.open:,} of at most {self.queue:,}: try again shortly")
            variants = self._variants_for(dict(zip(keys, fitted, strict=True)))
            return [self._start(variants[key], work) for key, (_, work) in zip(keys, works, strict=True)]

    def check_running(self) -> None:
        if self.stopping:
            raise Refused(503, "the judge is shutting down")

    def _gpu(self, settings: Settings) -> str | None:
        return self.backend.gpu if settings.device == "cuda" else None

    def _start(self, variant: _Variant, work: Work) -> Future[Any]:
        def run() -> Any:
            try:
                result = work(variant.backend)
            except JudgeOutage as outage:
                raise Refused(503, str(outage)) from None
            finally:
                count(-1)  # Before the client hears of it, and sends the next.
            self.check_running()  # Or the end of the judge's processes would look like the answer's fault.
            return result

        def count(change: int) -> None:
            with self._lock:
                variant.open += change
                self.open += change

        count(1)
        future = variant.threads.submit(run)
        future.add_done_callback(lambda _: count(-1) if future.cancelled() else None)
        return future

    def _variants_for(self, wanted: dict[str, Settings]) -> dict[str, _Variant]:
        own = self.backend.settings.model_dump_json()
        others = [key for key in wanted if key != own]
        if len(others) > MAX_VARIANTS:
            raise Refused(400, f"body: one request may hold at most {MAX_VARIANTS} choices of settings")
        for key in others:
            if key not in self._variants:
                if len(self._variants) >= MAX_VARIANTS:
                    idle = [name for name, variant in self._variants.items() if not variant.open and name not in wanted]
                    if not idle:
                        raise Refused(429, f"settings: {MAX_VARIANTS} other choices are in use: try again shortly")
                    threading.Thread(target=self._variants.pop(idle[0]).close, daemon=True).start()
                try:
                    self._variants[key] = _Variant(self.backend.variant(wanted[key]))
                except UserError as error:
                    raise Refused(503, str(error)) from None
            self._variants.move_to_end(key)
        return {own: self._own, **self._variants}
