"""Operators in NumPy, along the last axis. They only screen out degenerate programs, so they may approximate."""

import functools
from typing import Any

import numpy as np


def sigmoid(x: Any) -> Any:
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def gelu(x: Any) -> Any:
    return x * sigmoid(1.702 * x)


def elu(x: Any, alpha: float) -> Any:
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


def leaky(x: Any, slope: float = 0.25) -> Any:
    return np.where(x > 0, x, slope * x)


def mean(x: Any) -> Any:
    return x.mean(-1, keepdims=True)


def log_softmax(x: Any) -> Any:
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def log_sum_exp(x: Any) -> Any:
    return x.max(-1, keepdims=True) - log_softmax(x).max(-1, keepdims=True)


def rms(x: Any, eps: float = 1e-5) -> Any:
    return x / np.sqrt(mean(x * x) + eps)


def standard(x: Any) -> Any:
    return rms(x - mean(x))


def unit(x: Any) -> Any:
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def layer(x: Any) -> Any:
    """A freshly initialised layer gives values of either sign, with about 0.6 of its input's size."""
    return 0.6 * x * np.resize(np.array([1, -1], x.dtype), x.shape[-1])


def other(x: Any) -> Any:
    """Stands for a weight or a further input."""
    return noise(x.shape[-2:], 1, True).astype(x.dtype)


@functools.lru_cache(maxsize=1024)
def noise(shape: tuple[int, ...], seed: int, signed: bool) -> Any:
    rng = np.random.RandomState(seed)
    return (rng.randn(*shape) if signed else rng.rand(*shape)).astype(np.float32)
