"""A reward of your own: python rl/grpo.py --config rl/smoke.yaml --reward rewards/fewer_launches.py:reward"""

import math

from kernelloop.rewards import Attempt


def reward(attempt: Attempt) -> float | dict[str, float]:
    """One number, or named parts, which are summed and logged one by one."""
    if not attempt.verdict.correct:
        return 0.0
    launches = max(attempt.verdict.launches, 1)
    return {"correct": 1.0, "speed": max(0.0, math.log2(attempt.speedup)), "fusion": 1 / launches}
