"""What the service tells Prometheus, and its health."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from kernelloop.sandbox.service.host import Host
from kernelloop.sandbox.types import Status, Verdict

SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
FAILURES_IN_A_ROW = 3


class Metrics:
    """The service's counters, and whether its judge keeps failing."""

    def __init__(self, host: Host) -> None:
        own = self.registry = CollectorRegistry()
        self.requests = Counter("kernelloop_requests", "Requests answered.", ["route", "code"], registry=own)
        self._verdicts = Counter("kernelloop_verdicts", "Verdicts reached.", ["status"], registry=own)
        self._stages = Counter("kernelloop_stage_seconds", "Time in each stage of a verdict.", ["stage"], registry=own)
        self._seconds = Histogram(
            "kernelloop_verdict_seconds", "From an answer's arrival to its verdict.", buckets=SECONDS, registry=own
        )
        Gauge("kernelloop_queue", "Answers and tasks waiting or at work.", registry=own).set_function(lambda: host.open)
        Gauge("kernelloop_queue_limit", "The most that the queue takes.", registry=own).set(host.queue)
        for status in Status:
            self._verdicts.labels(status.value)
        self._failures = 0
        self.problem: str | None = None
        """Why the judge counts as unhealthy."""

    def observe(self, verdict: Verdict, seconds: float) -> None:
        self._verdicts.labels(verdict.status.value).inc()
        self._seconds.observe(seconds)
        for stage, spent in verdict.stages.items():
            self._stages.labels(stage).inc(max(spent, 0))
        if verdict.status is not Status.JUDGE_ERROR:
            self._failures, self.problem = 0, None
        elif (failures := self._failures + 1) < FAILURES_IN_A_ROW:
            self._failures = failures
        else:
            self.problem = verdict.message
