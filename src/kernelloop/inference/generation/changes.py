"""What may have been done to a model that the kernel, which is made from its configuration, would not follow."""

import copy
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from kernelloop.inference.standalone.runtime import global_hooks
from kernelloop.tasks.decoder.reading import Inexpressible


def check_as_configured(model: Any) -> None:
    """Refuses a model with a part or a constant other than its configuration gives, or with a hook."""
    if global_hooks():
        raise Inexpressible("a hook is registered for all modules")
    with torch.device("meta"):
        built = dict(type(model)(copy.deepcopy(model.config)).named_modules())
    for name, part in model.named_modules():
        if name and (name not in built or _behaviour(part) != _behaviour(built[name])):
            raise Inexpressible(f"its {name} was changed, or has a hook")


def fingerprint(model: Any) -> Hashable:
    """Stays the same while only the values of its weights change."""
    parts = tuple(_behaviour(part) for part in model.modules() if part is not model)
    return parts, tuple(weight.data_ptr() for weight in model.parameters()), global_hooks()


def _behaviour(part: nn.Module) -> Hashable:
    hooks = part._forward_hooks | part._forward_pre_hooks
    # transformers leaves hooks of its own, which only record.
    foreign = tuple(
        key for key, hook in hooks.items() if not getattr(hook, "__module__", "").startswith("transformers.")
    )
    constants = tuple((key, each) for key, each in vars(part).items() if isinstance(each, float) or key == "layer_idx")
    return parametrize.type_before_parametrizations(part), "forward" in vars(part), foreign, constants
