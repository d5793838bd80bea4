"""The steps that programs are made of. Each means what the torch op of the same name means."""

from dataclasses import dataclass
from typing import Literal

from fxquant.program.program import Step
from fxquant.program.sizes import Size

ActivationKind = Literal[
    "clamp",
    "leaky_relu",
    "hardswish",
    "hardsigmoid",
    "silu",
    "gelu",
    "gelu_tanh",
    "sigmoid",
    "tanh",
    "mish",
    "elu",
]


@dataclass(frozen=True)
class Activation:
    """An elementwise function. ReLU, ReLU6 and hardtanh are clamps; None is no limit."""

    kind: ActivationKind
    low: float | None = None
    high: float | None = None
    slope: float = 0.0
    """Just below zero, for leaky ReLU and ELU."""


@dataclass(frozen=True)
class Weight:
    """Names of the constants behind a weight, whose value is `(values - zero_point) * scale`."""

    values: str
    """int8 in torch's layout for the layer; float32 if `scale` is None. With `bits=4`, uint8 of shape
    (rows, ceil(columns / 2)) that holds value + 8, the even column in the low half."""
    scale: str | None
    """float32, one per output channel (embedding row); with `group_size`, (rows, ceil(columns / size))."""
    shape: tuple[int, ...]
    """The float weight's shape."""
    zero_point: str | None = None
    """float32, shaped like `scale`; None for symmetric weights. Whole numbers except in embeddings."""
    bits: int = 8
    group_size: int | None = None
    """Only weight-only linears and embeddings have groups or 4 bits."""


@dataclass(frozen=True, kw_only=True)
class Layer(Step):
    """`activation(layer(inputs[0]) + bias + inputs[1])`; the residual `inputs[1]` is optional.

    "static": `inputs[0]` is uint8. Its gain, if any, is already divided out of the weight.
    "dynamic": `inputs[0]` times `input_gain` is rounded to 0..`input_qmax` over the range of its finite values
    and zero: a range per row for a linear, per sample for a conv. The gain is divided out likewise.
    "float": the input is not rounded; the weight is dequantized, or is float.
    """

    mode: Literal["static", "dynamic", "float"]
    weight: Weight
    bias: str | None = None
    activation: Activation | None = None
    input_gain: str | None = None
    input_qmax: int = 255


@dataclass(frozen=True, kw_only=True)
class Linear(Layer):
    pass


@dataclass(frozen=True, kw_only=True)
class Conv(Layer):
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[Size, Size], ...]
    """Zeros before and after each spatial axis. A computed amount may be negative, which crops."""
    groups: int = 1


@dataclass(frozen=True, kw_only=True)
class ConvTranspose(Layer):
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]
    output_padding: tuple[int, ...]
    groups: int = 1
    output_size: tuple[Size, ...] | None = None
    """Spatial sizes; they decide the output padding where given."""


@dataclass(frozen=True, kw_only=True)
class Convert(Step):
    """The same numbers in the output's format."""


@dataclass(frozen=True, kw_only=True)
class Activate(Step):
    activation: Activation


@dataclass(frozen=True, kw_only=True)
class Binary(Step):
    """Two inputs, broadcast; or one input and `scalar` on the right."""

    op: Literal["add", "sub", "mul", "truediv"]
    scalar: float | None = None
    activation: Activation | None = None


@dataclass(frozen=True, kw_only=True)
class PRelu(Step):
    slopes: str
    """One for each channel of axis 1, or one for all."""


@dataclass(frozen=True, kw_only=True)
class Affine(Step):
    """`x * scale + shift` along axis 1: a batch norm that no layer absorbed."""

    scale: str
    shift: str
    activation: Activation | None = None


@dataclass(frozen=True, kw_only=True)
class Cat(Step):
    axis: int


@dataclass(frozen=True, kw_only=True)
class Pad(Step):
    amounts: tuple[Size, ...]
    """In `F.pad`'s order: last axis first."""
    mode: Literal["constant", "reflect", "replicate", "circular"] = "constant"
    value: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Upsample(Step):
    """Nearest-neighbour `F.interpolate`, by `size` or by `scale_factor`."""

    size: tuple[Size, ...] | None = None
    scale_factor: tuple[float, ...] | None = None
    exact: bool = False
    """Mode "nearest-exact"."""


@dataclass(frozen=True, kw_only=True)
class Interpolate(Step):
    """Linear, bilinear or trilinear `F.interpolate`, by `size` or by `scale_factor`."""

    size: tuple[Size, ...] | None = None
    scale_factor: tuple[float, ...] | None = None
    align_corners: bool = False


@dataclass(frozen=True, kw_only=True)
class Pool(Step):
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    ceil_mode: bool = False


@dataclass(frozen=True, kw_only=True)
class MaxPool(Pool):
    dilation: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class AvgPool(Pool):
    count_include_pad: bool = True
    divisor: int | None = None


@dataclass(frozen=True, kw_only=True)
class AdaptiveAvgPool(Step):
    size: tuple[Size | None, ...]
    """One entry per pooled (trailing) axis; None keeps its length."""


@dataclass(frozen=True, kw_only=True)
class Mean(Step):
    axes: tuple[int, ...]
    keepdim: bool = False


@dataclass(frozen=True, kw_only=True)
class Reduce(Step):
    op: Literal["sum", "norm", "max"]
    """The norm is the Euclidean one."""
    axes: tuple[int, ...]
    keepdim: bool = False


@dataclass(frozen=True, kw_only=True)
class Reshape(Step):
    shape: tuple[Size, ...]
    """May hold one -1."""


@dataclass(frozen=True, kw_only=True)
class Flatten(Step):
    start: int = 0
    end: int = -1


@dataclass(frozen=True, kw_only=True)
class Permute(Step):
    axes: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Transpose(Step):
    first: int
    second: int


@dataclass(frozen=True, kw_only=True)
class Slice(Step):
    """Python's `start:stop:step` on one axis; the step is positive."""

    axis: int
    start: Size | None = None
    stop: Size | None = None
    step: int = 1


@dataclass(frozen=True, kw_only=True)
class Select(Step):
    axis: int
    index: int


@dataclass(frozen=True, kw_only=True)
class LayerNorm(Step):
    """Over the last axis."""

    width: int
    eps: float
    weight: str | None = None
    bias: str | None = None
    centred: bool = True
    """False leaves the mean in, which is RMS norm."""


@dataclass(frozen=True, kw_only=True)
class GroupNorm(Step):
    """With as many groups as channels, instance norm."""

    channels: int
    groups: int
    eps: float
    weight: str | None = None
    bias: str | None = None
    activation: Activation | None = None


@dataclass(frozen=True, kw_only=True)
class Softmax(Step):
    axis: int


@dataclass(frozen=True, kw_only=True)
class Attention(Step):
    """Scaled dot-product attention of query, key, value and an optional bool or float mask.

    The value may have fewer heads (axis -3) than the query: neighbouring query heads then share one.
    """

    scale: float | None = None
    causal: bool = False


@dataclass(frozen=True, kw_only=True)
class Embedding(Step):
    """Rows of a quantized table, by int64 or int32 indices."""

    weight: Weight
