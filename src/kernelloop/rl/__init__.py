"""Reinforcement learning on TRL's GRPOTrainer, rewarded by the judge. Input is checked before torch is imported."""

from kernelloop.rl.config import GrpoConfig
from kernelloop.rl.train import train_grpo

__all__ = ["GrpoConfig", "train_grpo"]
