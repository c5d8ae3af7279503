"""What a verdict is worth, and the one reward function that TRL calls. Importing this does not import torch."""

from kernelloop.rewards.adapter import JudgeReward
from kernelloop.rewards.presets import PRESETS, Attempt, RewardConfig, reward
from kernelloop.rewards.scoring import Scorer

__all__ = ["PRESETS", "Attempt", "JudgeReward", "RewardConfig", "Scorer", "reward"]
