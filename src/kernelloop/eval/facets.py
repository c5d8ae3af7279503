"""What a report sorts tasks by, besides the suite's own groups."""

import re
from typing import Any

from kernelloop.sandbox import Trace

FACETS = {"groups": "group", "families": "family", "difficulties": "difficulty"}
"""Each key of a model's scores, and the field of `Sample` behind it."""

# A task belongs to the first that any of its ops fits.
_FAMILIES = {
    "recurrent": r"lstm|gru|rnn_.*",
    "attention": r".*attention.*",
    "convolution": r"conv.*",
    "matmul": r"linear|bilinear|matmul|einsum|tensordot|dot|mv|(add|b|badd|addb)?mm",
    "loss": r".*loss.*|kl_div|binary_cross_entropy.*",
    "norm": r".*norm",
    "pooling": r".*pool.*",
    "softmax": r".*softmax",
    "scan": r"(log)?cum.*",
    "reduction": r"sum|mean|prod|var|std|logsumexp|(a|arg)?(max|min)|topk|sort",
}
_DIFFICULTIES = {1: "1 op", 4: "2 to 4 ops", 16: "5 to 16 ops"}


def facets(trace: Trace | None) -> dict[str, Any]:
    if trace is None:
        return {}
    names = {op.name for op in trace.ops}
    fitting = (family for family, pattern in _FAMILIES.items() if any(re.fullmatch(pattern, name) for name in names))
    sizes = (label for most, label in _DIFFICULTIES.items() if len(trace.ops) <= most)
    return {"family": next(fitting, "pointwise"), "difficulty": next(sizes, "17 ops or more")}
