"""From ATen's ops to the compiler's own. Importing the modules of rules is what registers them."""

from kernelloop.compiler.lower import layers, losses, pointwise, products, reductions, scatters, shapes, sorting
from kernelloop.compiler.lower.graph import lower

__all__ = ["layers", "losses", "lower", "pointwise", "products", "reductions", "scatters", "shapes", "sorting"]
