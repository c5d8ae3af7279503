"""The families whose graphs are no chains: branches, blocks, modules, the stages of networks and formulas."""

import random
from typing import Literal

from kernelloop.tasks.synthesis.blocks.block import BlockDraft
from kernelloop.tasks.synthesis.blocks.branches import branches
from kernelloop.tasks.synthesis.blocks.convolutional import conv_block
from kernelloop.tasks.synthesis.blocks.expression import expression
from kernelloop.tasks.synthesis.blocks.modules import module
from kernelloop.tasks.synthesis.blocks.network import network
from kernelloop.tasks.synthesis.blocks.transformer import transformer
from kernelloop.tasks.synthesis.shape_rules import Misfit
from kernelloop.tasks.synthesis.types import Size, TaskForm

BlockFamily = Literal["branches", "transformer", "conv_block", "module", "network", "expression"]
BUILDERS = {
    "branches": branches,
    "transformer": transformer,
    "conv_block": conv_block,
    "module": module,
    "network": network,
    "expression": expression,
}


def draw(rng: random.Random, family: str, size: Size, ops: tuple[str, ...], form: TaskForm) -> BlockDraft | None:
    """None if what was drawn does not fit together, or is of another size."""
    block = BlockDraft(rng, "large" if size == "huge" else size, ops, form)  # Their own sizes reach no further.
    try:
        BUILDERS[family](block)
    except Misfit:
        return None
    return block if block.fits() else None
