import runpy
from pathlib import Path

import pytest

from kernelloop import Task


@pytest.fixture(scope="session")
def difference():
    return runpy.run_path(Path(__file__).parents[2] / "scripts/check_graphs.py")["difference"]


@pytest.fixture(scope="session")
def task():
    """A task from the body of `forward`, which has `x` of 4 by 6 and `y` of 6 by 6. `|>` starts a new line."""

    def make(forward, init="pass", inputs="torch.randn(4, 6), torch.randn(6, 6)", top=""):
        body = forward.replace(" |> ", "\n        ")
        return Task(
            forward,
            f"import torch\nimport torch.nn.functional as F\nfrom torch import nn\n{top}\n\nclass Model(nn.Module):\n"
            f"    def __init__(self):\n        super().__init__()\n        {init}\n\n"
            f"    def forward(self, x, y):\n        {body}\n\n\n"
            f"def get_inputs():\n    return [{inputs}]\n\n\ndef get_init_inputs():\n    return []\n",
        )

    return make
