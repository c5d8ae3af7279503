"""How much GPU memory a plan asks for, and whose fault it is when memory runs out."""

import itertools
import math

from kernelloop.sandbox.protocol.jobs import CheckAnswer, OutOfMemory, TaskInfo
from kernelloop.sandbox.protocol.plan import ITEM_SIZE, Plan
from kernelloop.sandbox.types import Refusal, Status

USABLE_MEMORY = 0.8
"""The share of a card that is left for jobs, beside the workers' contexts and caches."""
FEWEST_COPIES = 2
"""A check holds a task's inputs, weights and outputs at least twice: the answer's, and the reference's."""


def allocated_bytes(plan: Plan) -> int:
    """The most that the answer's own buffers take at one time."""
    steps = [*(step.tensors for step in (*plan.prepare, *plan.forward)), plan.outputs]
    first: dict[int, int] = {}
    last: dict[int, int] = {}
    for place, views in enumerate(steps):
        for view in views:
            first.setdefault(view.storage, place)
            last[view.storage] = place
    changes = [0] * (len(steps) + 1)
    for number, start in first.items():
        storage = plan.storages[number]
        if storage.role in ("scratch", "kept"):
            changes[start] += storage.nbytes
            changes[last[number] + 1 if storage.role == "scratch" else -1] -= storage.nbytes
    return max(itertools.accumulate(changes))


def task_failure(info: TaskInfo, capacity: float) -> Refusal:
    """For a task that ran out of memory alone on the GPU. Only its size condemns it, as others may hold memory."""
    trace = info.trace
    specs = (*trace.inputs.values(), *trace.weights.values(), *trace.outputs)
    size = sum(math.prod(spec.shape) * ITEM_SIZE.get(spec.dtype, 1) for spec in specs)
    if max(FEWEST_COPIES * size, 4 * trace.largest()) > USABLE_MEMORY * capacity:
        return Refusal(Status.BAD_TASK, f"the task and its checks do not fit in {capacity / 1e9:.3g} GB of GPU memory")
    return Refusal(Status.JUDGE_ERROR, "the task and its checks do not fit in the GPU's free memory")


def answer_failure(job: CheckAnswer, failure: OutOfMemory, capacity: float) -> Refusal:
    """For a check that ran out of memory alone on the GPU: the answer is blamed only for its own allocations."""
    own, peak = allocated_bytes(job.plan) if job.plan else 0, job.calibration.peak_bytes
    if own > peak / FEWEST_COPIES and own + peak > USABLE_MEMORY * capacity:
        message = f"the answer's own buffers take {own / 1e9:.3g} GB, and the GPU ran out of memory"
        return Refusal(Status.RUNTIME_ERROR, message)
    return Refusal(Status.JUDGE_ERROR, f"the checks do not fit in the GPU's free memory ({failure.words})")
