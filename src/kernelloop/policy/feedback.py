"""What a model is told about its last answer, in curation, GRPO and inference alike."""

from kernelloop.sandbox.types import Status, Verdict

_AGAIN = "Write ModelNew again in full, in one Python block."


def feedback(verdict: Verdict) -> str:
    """The next user message: why the answer failed, or how fast it was. Short, since every later turn carries it."""
    if verdict.status is Status.NO_CODE:
        return f"Your reply held no finished code block. Reason briefly. {_AGAIN}"
    if not verdict.correct:
        message = verdict.message.strip()
        found = f"Verdict: {verdict.status.value}." + (f"\n{message}" if message else "")
        return f"{found}\n{'Fix it. ' if verdict.status.answers_fault else ''}{_AGAIN}"
    facts = [f"{verdict.launches} launch{'' if verdict.launches == 1 else 'es'}"] if verdict.launches else []
    if verdict.time_ms and verdict.speedup:
        facts.append(f"{verdict.time_ms:.3g} ms, {verdict.speedup:.2f}x the baseline's speed")
    if verdict.kernel_share is not None and verdict.kernel_share < 0.995:
        facts.append(f"{1 - verdict.kernel_share:.0%} of the time in PyTorch")
    return f"Verdict: correct{''.join(f', {fact}' for fact in facts)}.\nMake it faster. {_AGAIN}"
