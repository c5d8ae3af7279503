"""Muon for a model's inner matrices and AdamW for the rest, as the one optimiser that the trainers expect.

`torch.optim.Muon` takes no other parameters, launches kernels matrix by matrix, and works in bfloat16, which is very
slow on a CPU without it.
"""

from collections import defaultdict
from typing import Any

import torch

MOMENTUM = 0.95
ITERATIONS = 5


class Muon(torch.optim.AdamW):
    """AdamW, whose first group of parameters takes Muon's step in its place."""

    def __init__(self, model: Any, args: Any) -> None:
        outer = {id(model.get_input_embeddings().weight), id(model.get_output_embeddings().weight)}
        learning = [p for p in model.parameters() if p.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in learning if p.dim() == 2 and id(p) not in outer], "muon": True},
            {"params": [p for p in learning if id(p) in outer]},
            {"params": [p for p in learning if p.dim() != 2], "weight_decay": 0.0},
        ]
        betas = (args.adam_beta1, args.adam_beta2)
        super().__init__(groups, args.learning_rate, betas, args.adam_epsilon, args.weight_decay)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        group = self.param_groups[0]
        by_shape = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                by_shape[weight.shape].append(weight)
        for shape, weights in by_shape.items():
            gradients = torch.stack([weight.grad for weight in weights])
            state = self.state[weights[0]]  # One stack for all of a shape. AdamW looks for a step when it loads.
            if not state:
                state.update(step=torch.tensor(0.0), momentum=torch.zeros_like(gradients))
            momentum = state["momentum"].lerp_(gradients, 1 - MOMENTUM)
            updates = orthogonalise(gradients.lerp_(momentum, MOMENTUM)).to(gradients.dtype).contiguous()
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
            # This scale gives the updates the size of AdamW's, so that one learning rate serves both.
            torch._foreach_add_(weights, updates.unbind(), alpha=-group["lr"] * 0.2 * max(shape) ** 0.5)
            for weight in weights:
                weight.grad = None  # So AdamW passes over it.
        super().step()


def orthogonalise(matrices: torch.Tensor) -> torch.Tensor:
    """A stack of matrices with all their singular values moved close to 1, by Newton-Schulz iteration."""
    tall = matrices.size(1) > matrices.size(2)
    x = matrices.mT if tall else matrices
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)).to(torch.bfloat16 if x.is_cuda else torch.float32)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x
