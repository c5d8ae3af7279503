"""The words of a task: names, docstrings and comments. In each pool the commonest comes first."""

import random


def _pools(text: str) -> dict[str, tuple[str, ...]]:
    return {key.strip(): tuple(words.split()) for key, _, words in (line.partition(":") for line in text.split("\n"))}


NAMES = _pools("""\
in_features: in_features input_size input_dim in_dim d_in d_model n_inputs
out_features: out_features hidden_size output_size out_dim hidden_dim d_out n_outputs units
in_channels: in_channels in_channels in_channels input_channels c_in in_ch in_planes
out_channels: out_channels out_channels out_channels output_channels c_out out_ch planes num_filters
width: num_features num_channels features channels hidden_size embed_dim
normalized_shape: normalized_shape norm_shape feature_shape
dim: axis dim dim reduce_dim target_dim along
kernel_size: kernel_size kernel_size kernel_size window filter_size ksize pool_size
stride: stride stride stride step strides
padding: padding padding padding pad
output_padding: output_padding output_padding out_pad
dilation: dilation dilation dilation_rate
groups: groups groups conv_groups
num_groups: num_groups groups n_groups norm_groups
bias: bias bias use_bias has_bias
eps: eps epsilon norm_eps
momentum: momentum norm_momentum
alpha: alpha elu_alpha saturation
negative_slope: negative_slope slope leak
min_val: min_val lower low min_value
max_val: max_val upper high max_value
min_value: min_value clamp_min lower_bound lo min_val
max_value: max_value clamp_max upper_bound hi max_val
add_value: add_value offset shift constant beta
subtract_value: subtract_value offset baseline center
scaling_factor: scaling_factor scale scale_factor multiplier gain gamma
divisor: divisor temperature denominator divide_by
threshold: threshold delta cutoff
margin: margin gap
dropout: dropout_p dropout_rate p_drop
bias_weight: bias bias bias offset beta add_term shift
scale_weight: scale scale multiplier gamma gain weight scaling
shift_weight: mean offset center shift subtrahend
limit_weight: limit bound cap level
matrix: weight weight W proj_weight""")
MODULES = _pools("""\
layer_norm: norm ln layer_norm
rms_norm: norm rms_norm
linear: linear gemm matmul fc proj dense
batch_norm: bn batch_norm norm batchnorm
group_norm: group_norm gn norm groupnorm
instance_norm: instance_norm norm inorm
conv: conv conv conv convolution conv_layer filter
conv_transpose: conv_transpose conv_transpose deconv upconv transposed_conv
depthwise_conv: depthwise conv dwconv
max_pool: max_pool pool maxpool downsample
avg_pool: avg_pool pool avgpool downsample
global_avg_pool: global_pool gap pool
loss: loss_fn criterion loss
pointwise: act activation nonlinearity""")
INPUTS = _pools("""\
first: x x x x x x x x inputs data feats A a
matmul: A a x lhs left
loss: predictions logits x outputs pred
second: y other z skip extra B b rhs
factor: B b y rhs right
target: targets target labels y reference
mask: mask keep valid
number: s alpha factor
value: x x x x x x x out y h result
saved: residual identity shortcut original saved""")
AXES = {
    1: ("length", "num_elements"),
    2: ("batch_size dim", "batch_size features", "rows cols", "M N", "batch width", "num_tokens hidden"),
    3: ("batch_size dim1 dim2", "batch_size channels length", "batch seq_len hidden", "B T C"),
    4: ("batch_size channels height width", "batch_size features dim1 dim2", "N C H W", "batch heads rows cols"),
    5: ("batch_size channels depth height width", "N C D H W", "batch_size features dim1 dim2 dim3"),
}
SUMMARIES = (
    "Applies {} in turn.",
    "A small model: {}.",
    "Computes {} on its input.",
    "Module made of {}.",
    "This block performs {}, and returns the result.",
    "A network that runs its input through the following operations: {}.",
    "Reference implementation of {}.",
    "Fusable sequence ({}) for a benchmark.",
)
PROSE = """
the a of to with and for in on by each this that is are be will then after before over along across input output
tensor tensors shape size number value values layer model module operation result batch channel feature dimension
matrix vector kernel weight bias term factor constant element-wise learnable optional default larger smaller square
first last given same applied performs applies computes returns scales adds reduces normalizes followed convolution
activation pooling normalization multiplication scaling sum average maximum minimum loss random simple example test
2D 3D 1 2 (N, C) ReLU Softmax Sigmoid
""".split()  # noqa: SIM905
PARTS = "first second main inner outer pre post head tail stem block stage base extra final my new top low res".split()  # noqa: SIM905


def sentence(rng: random.Random) -> str:
    """Filler, which a model must learn to pass over. Some of its words are made up, since real ones will be new too."""
    words = [rng.choice(PROSE) if rng.random() < 0.85 else invented(rng) for _ in range(rng.randint(2, 11))]
    return " ".join([words[0].capitalize(), *words[1:]])


def invented(rng: random.Random) -> str:
    syllables = (rng.choice("bcdfghklmnprstvwz") + rng.choice("aeiouy") for _ in range(rng.randint(2, 3)))
    return "".join(syllables) + rng.choice("bdgkmpqx")


def decorated(rng: random.Random, name: str) -> str:
    """A name that no pool holds."""
    part = rng.choice(PARTS) if rng.random() < 0.6 else invented(rng)
    forms = (
        f"{part}_{name}",
        f"{name}_{part}",
        f"{name}{rng.randint(1, 3)}",
        f"{name}{rng.randint(1, 3)}d",
        invented(rng),
    )
    return rng.choice(forms)
