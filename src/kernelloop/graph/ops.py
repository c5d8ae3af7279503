"""Facts about ATen's ops, by `Node.name`. What an answer may call is the judge's own list, in `sandbox/protocol`."""

import re
from collections.abc import Collection


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


TRANSPOSES = _words("t transpose permute movedim swapaxes numpy_T mT")
SPLITS = _words("split split_with_sizes chunk unbind")
PASSES_ON = _words("""
    view view_as _unsafe_view reshape reshape_as flatten unflatten squeeze unsqueeze expand expand_as broadcast_to
    as_strided alias slice select narrow contiguous clone detach lift_fresh to _to_copy type_as
    dropout feature_dropout alpha_dropout
""").union(TRANSPOSES, SPLITS)
"""They move values and compute none. Whether they appear in a graph at all can depend on the sizes."""

COMMUTES = _words("add mul max min eq ne")
ALONG_AN_AXIS = _words("sum mean max min prod softmax log_softmax logsumexp cumsum cumprod argmax argmin var std")
SECOND_STAGE = {"mean": "sum"} | {name: name for name in _words("sum amax amin logsumexp linalg_vector_norm")}
"""For a reduction that can be done in parts, the one that joins the parts' results."""

SYNONYMS = {"multiply": "mul", "divide": "div", "true_divide": "div", "subtract": "sub", "clip": "clamp"}
"""Other names of one op, with the same arguments."""
_KIN = {
    "matmul": "mm bmm mv dot",
    "sub": "rsub",
    "neg": "negative",
    "abs": "absolute",
    "pow": "square",
    "clamp": "clamp_min clamp_max hardtanh relu6",
    "max": "amax maximum",
    "min": "amin minimum",
    "cat": "concat concatenate",
    "sigmoid": "special_expit",
    "softmax": "_softmax special_softmax",
    "log_softmax": "_log_softmax special_log_softmax",
    "logsumexp": "special_logsumexp",
    "norm": "linalg_norm linalg_vector_norm frobenius_norm",
}
COMMON_NAME = SYNONYMS | {other: name for name, others in _KIN.items() for other in others.split()}
"""One name for ops that a copy of a task may use in each other's place."""

SETTINGS = _words("stride dilation groups approximate is_causal reduction")
"""Arguments that call for another kernel when they are not at their default."""
PLACEMENT = _words("device layout pin_memory cudnn_enable cudnn_enabled")
"""Arguments that say where an op runs, and not what it computes. A graph leaves them out."""
UPDATES_STATISTICS = {"instance_norm": "use_input_stats"} | dict.fromkeys(
    _words("batch_norm native_batch_norm cudnn_batch_norm _batch_norm_impl_index"), "training"
)
"""With this argument true they write to `running_mean` and `running_var`, though their schemas do not say so."""
REPLACES_STORAGE = _words("resize resize_as set")
USES_FILES = _words("from_file save _print")

# A graph belongs to the first that any of its ops fits.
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


def family(names: Collection[str]) -> str:
    """What kind of task these ops make."""
    fitting = (family for family, pattern in _FAMILIES.items() if any(re.fullmatch(pattern, name) for name in names))
    return next(fitting, "pointwise")


def without_rank(name: str) -> str:
    """`conv` for `conv2d`."""
    return re.sub(r"[123]d$", "", name)
