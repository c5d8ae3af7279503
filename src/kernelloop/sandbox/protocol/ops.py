"""The ATen ops that a plan may hold, by what kind of work they are."""

from typing import Literal

Kind = Literal["fill", "copy", "matmul", "convolution", "attention", "other"]
LIBRARY: tuple[Kind, ...] = ("matmul", "convolution", "attention")

_NAMES: dict[Kind, str] = {
    "fill": "fill zero arange eye",
    "copy": "copy clone _to_copy cat stack constant_pad_nd repeat",
    "matmul": "linear matmul mm bmm mv dot addmm addmv addbmm baddbmm _int_mm _scaled_mm",
    "convolution": "convolution _convolution",
    "attention": "scaled_dot_product_attention",
    "other": """
        abs acos acosh add addcdiv addcmul addr angle asin asinh atan atan2 atanh bitwise_and bitwise_left_shift
        bitwise_not bitwise_or bitwise_right_shift bitwise_xor __lshift__ __rshift__ ceil clamp clamp_max clamp_min
        complex copysign cos cosh deg2rad digamma div eq erf erfc erfinv exp exp2 expm1 floor floor_divide fmax fmin
        fmod frac ge gt heaviside hypot isinf isnan isneginf isposinf le lerp lgamma log log10 log1p log2 logaddexp
        logical_and logical_not logical_or logical_xor logit lt masked_fill maximum minimum mul nan_to_num ne neg polar
        pow reciprocal remainder round rsqrt rsub sgn sigmoid sign signbit sin sinc sinh sqrt sub tan tanh threshold
        trunc where xlogy
        celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid_forward mish _prelu_kernel
        relu rrelu_with_noise silu softplus softshrink _softmax _log_softmax _safe_softmax
        all any amax amin aminmax argmax argmin count_nonzero cummax cummin cumprod cumsum dist kthvalue logcumsumexp
        linalg_vector_norm logsumexp max mean median min mode nansum norm prod sort std std_mean sum topk trace var
        var_mean
        batch_norm instance_norm rms_norm native_batch_norm _native_batch_norm_legit
        _native_batch_norm_legit_no_training native_group_norm native_layer_norm renorm _weight_norm_interface
        _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d avg_pool2d avg_pool3d
        max_pool2d_with_indices max_pool3d_with_indices im2col col2im grid_sampler_2d grid_sampler_3d
        upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d
        upsample_nearest3d upsample_trilinear3d pixel_shuffle pixel_unshuffle channel_shuffle reflection_pad1d
        reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
        bucketize diag_embed diagonal_copy embedding flip gather index index_add index_copy index_fill index_put
        _index_put_impl index_select masked_scatter roll scatter scatter_add scatter_reduce searchsorted select_scatter
        slice_scatter take tril triu tril_indices triu_indices block_diag linspace logspace
        binary_cross_entropy binary_cross_entropy_with_logits huber_loss mse_loss nll_loss_forward nll_loss2d_forward
        smooth_l1_loss soft_margin_loss _cdist_forward _euclidean_dist _trilinear linalg_cross _addmm_activation
        _fft_c2c _fft_c2r _fft_r2c lstm gru rnn_relu rnn_tanh
        bernoulli native_dropout normal rand rand_like randint randn randn_like randperm uniform
    """,
}
KINDS: dict[str, Kind] = {name: kind for kind, names in _NAMES.items() for name in names.split()}

# Composites that pick a fused kernel on a GPU, and so are recorded as they are called. All others are decomposed.
RECURRENT = frozenset({"lstm", "gru", "rnn_relu", "rnn_tanh"})
WHOLE = RECURRENT | {"linear", "matmul", "scaled_dot_product_attention", "batch_norm", "instance_norm", "rms_norm"}


def base_name(op: str) -> str:
    """`add` for `add_.Tensor`."""
    name = op.partition(".")[0]
    return name if name.endswith("__") else name.removesuffix("_")


def kind_of(op: str) -> Kind | None:
    """None for an op that no plan may hold."""
    return KINDS.get(base_name(op))
