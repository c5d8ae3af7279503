"""What a model is told about its last answer, in curation, GRPO and inference alike."""

from kernelloop.policy.prompt import Messages, fence
from kernelloop.sandbox.types import Status, StepProfile, Verdict

CUT_OFF = "the reply was cut off at the token limit, before it was finished"
_AGAIN = "Write ModelNew again in full, in one Python block."


def noting_cut_off(verdict: Verdict, cut_off: bool) -> Verdict:
    """`verdict`, naming the token limit if that is why it found no code. The judge sees the code, not the reply."""
    return verdict.model_copy(update={"message": CUT_OFF}) if cut_off and verdict.status is Status.NO_CODE else verdict


def feedback(verdict: Verdict) -> str:
    """The next user message: why the answer failed, or how fast it was. Short, since every later turn carries it."""
    if verdict.status is Status.NO_CODE and "ModelNew" not in verdict.message:  # Else a block lacked the class.
        cause = "was cut off at the token limit, with" if verdict.message == CUT_OFF else "held"
        return f"Your reply {cause} no finished code block. Reason briefly. {_AGAIN}"
    demand = "Make it faster. " if verdict.correct else "Fix it. " if verdict.status.answers_fault else ""
    return f"{findings(verdict)}\n{demand}{_AGAIN}"


def worth_another_turn(verdict: Verdict) -> bool:
    """Whether a further answer could be shown to be better. Without a time, none beats a correct one."""
    return verdict.status.answers_fault or (verdict.correct and verdict.speedup is not None)


def findings(verdict: Verdict) -> str:
    """A verdict in words."""
    if not verdict.correct:
        message = verdict.message.strip()
        return f"Verdict: {verdict.status.value}." + (f"\n{message}" if message else "")
    facts = [f"{verdict.launches} launch{'' if verdict.launches == 1 else 'es'}"] if verdict.launches else []
    if verdict.time_ms and verdict.speedup:
        facts.append(f"{verdict.time_ms:.3g} ms, {verdict.speedup:.2f}x the baseline's speed")
    if verdict.kernel_share is not None and verdict.kernel_share < 0.995:
        facts.append(f"{1 - verdict.kernel_share:.0%} of the time in PyTorch")
    head = f"Verdict: correct{''.join(f', {fact}' for fact in facts)}."
    return "\n".join([head, *map(_step, verdict.profile)])


def exchange(code: str, response: str) -> Messages:
    """What a later turn sees of an earlier one. Its reasoning is left out, as chat templates do."""
    said = fence(code) if code else "(no finished code)"
    return [{"role": "assistant", "content": said}, {"role": "user", "content": response}]


def follow_up(code: str, verdict: Verdict) -> Messages:
    """The two messages that carry a judged answer into the next turn."""
    return exchange(code, feedback(verdict))


def _step(step: StepProfile) -> str:
    facts = [f"{step.time_ms:.3g} ms", f"{step.nbytes / max(step.time_ms, 1e-6) / 1e6:,.0f} GB/s over its tensors"]
    if step.registers is not None:
        facts += [f"{step.registers} registers", f"{step.spilled_bytes} bytes spilled a thread"]
    return f"line {step.line}, {step.name}: {', '.join(facts)}"
