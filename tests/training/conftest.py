import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from kernelloop import Task
from kernelloop.policy import build_prompt, format_reply
from kernelloop.sft import SftConfig, train_sft
from kernelloop.training.config import Scratch

TASK = """\
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x * 2.0

def get_inputs():
    return [torch.randn(4, 16)]

def get_init_inputs():
    return []
"""

ANSWER = """\
import torch
import triton
import triton.language as tl

@triton.jit
def kernel(x, y):
    i = tl.arange(0, 64)
    t0 = tl.load(x + i) * FACTOR
    tl.store(y + i, t0)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        y = torch.empty_like(x)
        kernel[(1,)](x, y)
        return y
"""


@pytest.fixture(scope="session")
def double():
    """A task with a right and a wrong answer that differ in one token."""
    return SimpleNamespace(
        task=Task("double", TASK), right=ANSWER.replace("FACTOR", "2.0"), wrong=ANSWER.replace("FACTOR", "3.0")
    )


@pytest.fixture(scope="session")
def samples(double, judge, tmp_path_factory):
    prompt = build_prompt(double.task, judge.trace(double.task), policy="library", target=judge.target)
    path = tmp_path_factory.mktemp("samples") / "sft.jsonl"
    replies = [format_reply("Scale it.", code) for code in (double.right, double.wrong)]
    rows = [{"prompt": prompt, "completion": [{"role": "assistant", "content": reply}]} for reply in replies]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows * 2))
    return path


@pytest.fixture(scope="session")
def command():
    """Runs `kernelloop write` on the CPU."""

    def run(*arguments):
        line = [sys.executable, "-m", "kernelloop", "write", *map(str, arguments), "--device", "cpu", "--json"]
        return subprocess.run(line, capture_output=True, text=True)

    return run


@pytest.fixture(scope="session")
def tiny():
    return Scratch(layers=1, width=64, heads=2, context=512)


@pytest.fixture(scope="session")
def undecided(samples, tiny, tmp_path_factory):
    """A model that gives the right and the wrong answer about equally often."""
    folder = tmp_path_factory.mktemp("undecided")
    config = SftConfig(max_steps=200, per_device_train_batch_size=4, learning_rate=2e-2, warmup_steps=5, muon=True)
    train_sft(config, tiny, samples, folder, "cpu")
    return folder
