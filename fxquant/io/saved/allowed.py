"""Every name that a saved model may use. Names are only ever added, since files rely on them.

Left out on purpose: whatever reads files, takes a callable, or sets a tensor's storage, size or strides.
"""

# Each stands for the torch function, F function, tensor method and aten operator of that name, and for
# their in-place forms, as far as those exist.
_ELEMENTWISE = """
abs absolute acos acosh add addcdiv addcmul angle arccos arcsin arctan arctan2 asin asinh atan atan2 atanh
bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil clamp clamp_max
clamp_min clip complex conj conj_physical copysign cos cosh deg2rad digamma div divide eq erf erfc erfinv exp
exp2 expm1 fix float_power floor floor_divide fmax fmin fmod frac ge greater greater_equal gt heaviside hypot
imag isclose isfinite isin isinf isnan isneginf isposinf ldexp le lerp less less_equal lgamma log log10 log1p
log2 logaddexp logical_and logical_not logical_or logical_xor logit lt maximum minimum mul multiply nan_to_num
ne neg negative not_equal polar positive pow rad2deg real reciprocal remainder resolve_conj resolve_neg round
rsqrt rsub sgn sign signbit sin sinc sinh sqrt square sub subtract tan tanh true_divide trunc where xlogy
__and__ __iand__ __ior__ __ixor__ __lshift__ __or__ __rshift__ __xor__
"""
_REDUCTIONS = """
all allclose amax amin aminmax any argmax argmin argsort argwhere bincount bucketize count_nonzero cummax cummin
cumprod cumsum diff dist equal histc is_nonzero kthvalue logcumsumexp logsumexp max mean median min mode nanmean
nanmedian nansum nonzero norm prod quantile searchsorted sort std std_mean sum topk trace unique
unique_consecutive var var_mean
"""
_PRODUCTS = """
addbmm addmm addmv baddbmm bmm cdist cholesky cross det dot einsum inner inverse istft kron matmul mm mv outer
stft tensordot
"""
_MOVES = """
alias atleast_1d atleast_2d atleast_3d block_diag broadcast_tensors broadcast_to cartesian_prod cat
channel_shuffle chunk clone column_stack concat concatenate constant_pad_nd contiguous copy detach diag
diag_embed diagonal diagonal_scatter dstack expand expand_as fill fill_diagonal flatten flip fliplr flipud gather
hstack index index_add index_copy index_fill index_put index_select lift_fresh lift_fresh_copy masked_fill
masked_scatter masked_select meshgrid moveaxis movedim mT narrow numpy_T permute ravel repeat repeat_interleave
reshape reshape_as roll rot90 scatter scatter_add scatter_reduce select select_scatter slice slice_scatter split
split_with_sizes squeeze stack swapaxes swapdims t take take_along_dim tensor_split tile transpose tril triu
unbind unflatten unfold unsafe_chunk unsafe_split unsqueeze view view_as view_as_complex view_as_real vstack zero
"""
_MAKERS = """
arange as_tensor bernoulli blackman_window empty empty_like eye full full_like hamming_window hann_window
linspace logspace multinomial new_empty new_full new_ones new_tensor new_zeros normal ones ones_like rand
rand_like randint randint_like randn randn_like randperm scalar_tensor tensor tril_indices triu_indices uniform
zeros zeros_like
"""
_CONVERSIONS = """
bfloat16 bool byte char cpu dim double finfo float half iinfo int is_complex is_contiguous is_floating_point
is_tensor item long ndimension nelement numel short size sym_float sym_int sym_ite sym_max sym_min sym_not
sym_constrain_range sym_constrain_range_for_size sym_numel sym_size sym_sqrt sym_sum to tolist type type_as
"""
_LAYERS = """
adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d
adaptive_max_pool3d affine_grid affine_grid_generator alpha_dropout avg_pool1d avg_pool2d avg_pool3d batch_norm
bilinear celu col2im conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution
cosine_similarity dropout dropout1d dropout2d dropout3d elu embedding embedding_bag feature_alpha_dropout
feature_dropout fold gelu glu grid_sample grid_sampler group_norm gru gru_cell gumbel_softmax hardshrink
hardsigmoid hardswish hardtanh im2col instance_norm interpolate layer_norm leaky_relu linear local_response_norm
log_sigmoid log_softmax logsigmoid lp_pool1d lp_pool2d lp_pool3d lstm lstm_cell max_pool1d
max_pool1d_with_indices max_pool2d max_pool2d_with_indices max_pool3d max_pool3d_with_indices max_unpool1d
max_unpool2d max_unpool3d mish multi_head_attention_forward normalize one_hot pad pairwise_distance pdist
pixel_shuffle pixel_unshuffle prelu reflection_pad1d reflection_pad2d reflection_pad3d relu relu6 renorm
replication_pad1d replication_pad2d replication_pad3d rms_norm rnn_relu rnn_relu_cell rnn_tanh rnn_tanh_cell
rrelu scaled_dot_product_attention selu sigmoid silu softmax softmin softplus softshrink softsign tanhshrink
threshold upsample upsample_bicubic2d upsample_bilinear upsample_bilinear2d upsample_linear1d upsample_nearest
upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
"""
_LOSSES = """
binary_cross_entropy binary_cross_entropy_with_logits cross_entropy cross_entropy_loss huber_loss kl_div l1_loss
mse_loss nll_loss nll_loss_nd smooth_l1_loss
"""
TENSOR_OPS = frozenset(
    (_ELEMENTWISE + _REDUCTIONS + _PRODUCTS + _MOVES + _MAKERS + _CONVERSIONS + _LAYERS + _LOSSES).split()
)

# As `torch.fft.rfft` and as `aten.fft_rfft`.
TORCH_PACKAGES = {
    "fft": "fft fft2 fftfreq fftn fftshift ifft ifft2 ifftn ifftshift irfft irfft2 irfftn rfft rfft2 rfftfreq rfftn",
    "linalg": "cholesky cross det eigh inv matmul matrix_norm norm pinv qr slogdet solve svd vecdot vector_norm",
    "special": "erf erfc erfinv exp2 expit expm1 log1p log_softmax logit logsumexp ndtr sinc softmax xlogy",
}

PYTHON_MODULES = {
    "operator": """abs add and_ eq floordiv ge getitem gt invert is_ is_not le lshift lt matmul mod mul ne neg
        not_ or_ pos pow rshift setitem sub truediv xor""",
    "builtins": "abs bool divmod float getattr int len max min pow round sum",
    "math": "ceil cos exp floor gcd isqrt log log10 log2 pow prod sin sqrt tan tanh trunc",
}

# What `getattr` may ask for: properties of tensors, of `finfo` and of torch's named results.
ATTRIBUTES = frozenset(
    """shape ndim dtype device layout data T mT H mH real imag is_cuda is_cpu is_nested is_sparse requires_grad
    type values indices min max eps tiny""".split()  # noqa: SIM905
)

_RANKED_MODULES = """
AdaptiveAvgPool AdaptiveMaxPool AvgPool BatchNorm CircularPad ConstantPad Conv ConvTranspose Dropout InstanceNorm
LPPool MaxPool MaxUnpool ReflectionPad ReplicationPad ZeroPad
"""
_OTHER_MODULES = """
AlphaDropout BCELoss BCEWithLogitsLoss Bilinear CELU ChannelShuffle CosineSimilarity CrossEntropyLoss Dropout ELU
Embedding EmbeddingBag FeatureAlphaDropout Flatten Fold GELU GLU GRU GRUCell GroupNorm Hardshrink Hardsigmoid
Hardswish Hardtanh Identity L1Loss LSTM LSTMCell LayerNorm LeakyReLU Linear LocalResponseNorm LogSigmoid
LogSoftmax MSELoss Mish MultiheadAttention NLLLoss PReLU PairwiseDistance PixelShuffle PixelUnshuffle RMSNorm RNN
RNNCell RReLU ReLU ReLU6 SELU SiLU Sigmoid Softmax Softmax2d Softmin Softplus Softshrink Softsign SyncBatchNorm
Tanh Tanhshrink Threshold TransformerDecoder TransformerDecoderLayer TransformerEncoder TransformerEncoderLayer
Unflatten Unfold Upsample UpsamplingBilinear2d UpsamplingNearest2d
"""
MODULES = frozenset(
    [*_OTHER_MODULES.split(), *(f"{name}{rank}d" for name in _RANKED_MODULES.split() for rank in (1, 2, 3))]
)
