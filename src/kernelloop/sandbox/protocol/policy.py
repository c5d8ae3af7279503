"""Which work an answer may leave to PyTorch."""

from collections import Counter
from collections.abc import Iterable

from kernelloop.graph.trace import Trace
from kernelloop.sandbox.protocol.ops import LIBRARY, base_name, kind_of
from kernelloop.sandbox.protocol.plan import Call, Plan
from kernelloop.sandbox.types import Policy, Refusal, Status

NO_LAUNCH = "forward launches no kernel of its own"
NOT_FED = "the output does not come from the answer's kernels: they change nothing that reaches it"
ONLY_COPIES = "the answer's kernels only copy what PyTorch computed"


def inspect(plan: Plan, trace: Trace, policy: Policy) -> None:
    """Refuse a plan that breaks the policy, or that holds an op from outside the list."""
    calls = [(step.op, step.line) for step in plan.forward.forms if isinstance(step, Call)]
    check_calls(calls, len(plan.launches), trace, policy)
    for step in (*plan.prepare.entries, *plan.forward.entries):
        if isinstance(step, Call) and kind_of(step.op) is None:
            message = f"{_where(step.op, step.line)} cannot be replayed; the `live` engine can run it"
            raise Refusal(Status.UNSUPPORTED, message)


def check_calls(calls: Iterable[tuple[str, int]], launches: int, trace: Trace, policy: Policy) -> None:
    """`calls` holds each PyTorch op of one forward, with its line in the answer."""
    used: Counter[str] = Counter()
    for op, line in calls if policy != "mixed" else ():
        kind = kind_of(op)
        if kind in ("fill", "copy"):
            continue
        if kind not in LIBRARY or policy == "strict":
            reason = f"the `{policy}` policy reserves that work for the answer's kernels"
        else:
            used[kind] += 1
            allowed = trace.library.get(kind, 0)
            if used[kind] <= allowed:
                continue
            reason = f"this task leaves {allowed or 'no'} {kind} call{'' if allowed == 1 else 's'} to PyTorch"
        raise Refusal(Status.FALLBACK, f"{_where(op, line)} runs in PyTorch, and {reason}")
    if not launches:
        raise Refusal(Status.FALLBACK, NO_LAUNCH)


def _where(op: str, line: int) -> str:
    return f"{f'line {line}: ' if line else ''}aten.{base_name(op)}"
