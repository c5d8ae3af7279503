"""What a verdict is worth, and the one reward function that TRL calls. Importing this does not import torch."""

from kernelloop.rewards.adapter import JudgeReward
from kernelloop.rewards.speed import RewardConfig, reward

__all__ = ["JudgeReward", "RewardConfig", "reward"]
