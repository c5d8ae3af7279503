"""Looking through the ops that an answer registers with `torch.library`, to the kernels that they launch."""

from typing import Any

import torch

ANY_DEVICE = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional", "CompositeImplicitAutograd", "")


def is_python(func: Any, device: str) -> bool:
    """Whether the op is implemented in Python for this device, `CUDA` or `CPU`."""
    name = func.name().partition("::")[2]
    return any(f"{func.namespace}/{name}/{key}" in torch.library._impls for key in (device, *ANY_DEVICE))


def run_python(func: Any, device: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call that implementation directly, so that the active dispatch mode sees what it does."""
    return func.redispatch(torch.DispatchKeySet(getattr(torch.DispatchKey, device)), *args, **kwargs)
