"""Reinforcement learning on TRL's GRPOTrainer, rewarded by the judge. Input is checked before torch is imported."""

from kernelloop.rl.train import GrpoConfig, train_grpo

__all__ = ["GrpoConfig", "train_grpo"]
