"""Small models, each with a trap of a kind that users of quantizers have reported.

Each ``case_<name>()`` returns ``(model.eval(), example_inputs)``, built afresh and seeded.
Most classes are local, so the float models do not pickle.

The right result, after prepare_fx with the default mapping, one calibration call on the example
inputs and convert_fx: outputs have the float model's shapes and dtypes, every non-empty float
output has at least 33 dB SQNR against the float model's, every other output is equal, and every
conv, transposed conv and linear runs in int8. One case differs: ``branch_on_data`` is refused
with a message that names the line.
"""

import functools

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations


def _case(build):
    """Seed, build, randomise every norm layer and switch to eval mode."""

    @functools.wraps(build)
    def case():
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model, *inputs = build()
            for m in model.modules():
                is_bn = isinstance(m, nn.modules.batchnorm._BatchNorm)
                if is_bn and m.running_mean is not None:
                    m.running_mean.normal_(0, 0.5)
                    m.running_var.uniform_(0.3, 2.0)
                if is_bn or isinstance(m, (nn.LayerNorm, nn.GroupNorm)):
                    if m.weight is not None:
                        m.weight.data.uniform_(0.5, 1.5)
                    if m.bias is not None:
                        m.bias.data.normal_(0, 0.3)
        return model.eval(), tuple(inputs)

    return case


def _net(forward, **parts):
    """A module with the given forward; plain tensors become buffers."""
    model = type("Net", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        if isinstance(part, torch.Tensor) and not isinstance(part, nn.Parameter):
            model.register_buffer(name, part)
        else:
            setattr(model, name, part)
    return model


def _conv(cin=4, cout=4, **kw):
    return nn.Conv2d(cin, cout, 3, padding=1, **kw)


def _img(c=4, h=8, w=8):
    return torch.randn(2, c, h, w)


def _seq():
    return torch.randn(2, 6, 8)


def _two(forward, **parts):
    """Two 4-channel convolutions, ``a`` and ``b``, and one image."""
    return _net(forward, a=_conv(), b=_conv(), **parts), _img()


def _chain(*layers):
    return nn.Sequential(*layers), _img()


def _param(*shape):
    return nn.Parameter(torch.randn(*shape) * 0.3)


def _attention(apply_mask):
    def forward(m, x, mask):
        scores = torch.matmul(m.q(x), m.k(x).transpose(1, 2)) * 0.35
        return m.o(torch.matmul(apply_mask(scores, mask).softmax(-1), m.v(x)))

    return _net(forward, **{n: nn.Linear(8, 8, bias=False) for n in "qkvo"})


def _future():
    return torch.ones(6, 6, dtype=torch.bool).triu(1)


# --- padding ---


@_case
def case_control_conv_bn_relu():
    """Control: an ordinary conv, BN, ReLU stack that any quantizer must get right."""
    return _chain(_conv(), nn.BatchNorm2d(4), nn.ReLU(), _conv())


@_case
def case_same_odd():
    """padding='same' is a string, and the int8 prepack op wants integers."""
    return _chain(nn.Conv2d(4, 6, 3, padding="same"))


@_case
def case_same_even_conv1d():
    """An even kernel needs one more padded sample on the right than on the left."""
    return nn.Sequential(nn.Conv1d(3, 6, 4, padding="same")), torch.randn(2, 3, 13)


@_case
def case_same_even_bn_relu():
    """Uneven same padding on one axis only, inside a fused conv, BN, ReLU."""
    return _chain(nn.Conv2d(4, 6, (4, 1), padding="same"), nn.BatchNorm2d(6), nn.ReLU())


@_case
def case_same_functional():
    """The padding string is a keyword of F.conv2d, not a module attribute."""
    return _net(lambda m, x: F.conv2d(x, m.w, None, padding="same"), w=_param(6, 4, 2, 3)), _img()


@_case
def case_same_reflect():
    """Uneven same padding combined with a non-zero padding mode."""
    return _chain(nn.Conv2d(4, 6, 4, padding="same", padding_mode="reflect"))


@_case
def case_pad_reflect_rect_relu():
    """Reflect padding with different height and width amounts, fused with ReLU."""
    return _chain(nn.Conv2d(4, 6, (3, 5), padding=(1, 2), padding_mode="reflect"), nn.ReLU())


@_case
def case_pad_replicate():
    """The border must repeat the edge pixel."""
    return _chain(_conv(padding_mode="replicate"))


@_case
def case_fpad_circular():
    """An explicit circular F.pad between two int8 convolutions."""
    return _two(lambda m, x: m.b(F.pad(m.a(x), (1, 2, 2, 1), mode="circular")))


@_case
def case_fpad_value_out_of_range():
    """The fill value lies far outside the range of the padded tensor."""
    return _two(lambda m, x: m.b(F.pad(m.a(x), (1, 1, 1, 1), value=-9.0)))


# --- transposed convolution ---


@_case
def case_deconv_unet_up():
    """The usual U-Net step (kernel 2, stride 2, half the channels) trips two int8 engines."""
    return nn.Sequential(nn.ConvTranspose2d(64, 32, 2, stride=2)), _img(64)


@_case
def case_deconv_output_padding():
    """Stride and output_padding differ between the axes."""
    return _chain(nn.ConvTranspose2d(4, 6, 3, stride=(2, 3), padding=1, output_padding=(1, 2)))


@_case
def case_deconv3d_bn():
    """A 3-d transposed conv folded with its BN."""
    up = nn.ConvTranspose3d(2, 4, 2, stride=2)
    return nn.Sequential(up, nn.BatchNorm3d(4)), torch.randn(1, 2, 3, 4, 5)


@_case
def case_deconv_groups():
    """With groups, no single weight axis lists the output channels."""
    return _chain(nn.ConvTranspose2d(4, 6, 3, stride=2, groups=2))


@_case
def case_deconv_bn_relu():
    """BN must be folded along axis 1; equal channel counts hide a wrong axis."""
    return _chain(nn.ConvTranspose2d(4, 4, 2, stride=2), nn.BatchNorm2d(4), nn.ReLU())


@_case
def case_deconv_groups_bn():
    """Folding BN into a grouped transposed conv needs a per-group reshape."""
    return nn.Sequential(nn.ConvTranspose2d(6, 9, 2, stride=2, groups=3), nn.BatchNorm2d(9)), _img(6)


@_case
def case_deconv_uneven_channels():
    """One huge weight in channel 0 ruins the other channels unless scales are per channel."""
    up = nn.ConvTranspose2d(4, 16, 3, bias=False)
    up.weight.data[:, 0] = 0
    up.weight.data[0, 0, 1, 1] = 20  # the input channel under this outlier is silent
    x = _img()
    x[:, 0] = 0
    return nn.Sequential(up), x


@_case
def case_deconv_output_size():
    """A constant output_size argument decides the output padding at call time."""
    up = nn.ConvTranspose2d(4, 4, 3, stride=2, padding=1)
    return _net(lambda m, x: m.up(x, output_size=[10, 12]), up=up), _img(4, 5, 6)


@_case
def case_deconv_functional():
    """F.conv_transpose2d with a parameter as weight."""
    return _net(lambda m, x: F.conv_transpose2d(x, m.w, None, 2, 1, 1), w=_param(4, 6, 3, 3)), _img()


# --- sharing and fusion ---


@_case
def case_shared_conv_one_bn():
    """One conv is called twice, and only one call is followed by BN."""

    def forward(m, x, y):
        return m.conv(x), m.bn(m.conv(y))

    return _net(forward, conv=_conv(), bn=nn.BatchNorm2d(4)), _img(), _img()


@_case
def case_shared_conv_one_relu():
    """One conv is called twice, and only one call is followed by ReLU."""
    return _net(lambda m, x: m.conv(m.act(m.conv(x))), conv=_conv(), act=nn.ReLU()), _img()


@_case
def case_shared_block():
    """A whole conv, BN, ReLU block is applied twice."""
    block = nn.Sequential(_conv(), nn.BatchNorm2d(4), nn.ReLU())
    return _net(lambda m, x: m.block(m.block(x)), block=block), _img()


@_case
def case_shared_relu():
    """One ReLU instance follows two different convolutions."""
    return _two(lambda m, x: m.act(m.b(m.act(m.a(x)))), act=nn.ReLU(inplace=True))


@_case
def case_tied_conv_weights():
    """Two convs share a Parameter; folding BN into one must not change the other."""
    model, x = _two(lambda m, x: m.b(m.bn(m.a(x))), bn=nn.BatchNorm2d(4))
    model.b.weight = model.a.weight
    return model, x


@_case
def case_tied_transposed_weight():
    """A decoder reuses the encoder module's weight through F.linear."""
    return _net(lambda m, x: F.linear(m.enc(x), m.enc.weight.t()), enc=nn.Linear(8, 5)), _seq()


@_case
def case_conv_bn_bn():
    """A second BN follows the one that gets folded."""
    return _chain(_conv(), nn.BatchNorm2d(4), nn.BatchNorm2d(4))


@_case
def case_bn_without_running_stats():
    """This BN uses batch statistics even in eval mode and cannot be folded."""
    return _chain(_conv(), nn.BatchNorm2d(4, track_running_stats=False))


@_case
def case_linear_view_bn():
    """A reshape sits between the linear and its BN."""

    def forward(m, x):
        return m.bn(m.fc(x).view(-1, 3, 2, 2))

    return _net(forward, fc=nn.Linear(8, 12), bn=nn.BatchNorm2d(3)), torch.randn(5, 8)


@_case
def case_conv_subclass():
    """A Conv2d subclass with its own forward, which pads and then calls the base."""

    class Causal(nn.Conv2d):
        def forward(self, x):
            return super().forward(F.pad(x, (2, 0, 2, 0)))

    return _chain(Causal(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU())


@_case
def case_functional_all_kwargs():
    """F.conv2d and F.linear receive every argument by keyword."""

    def forward(m, x):
        return F.linear(input=F.conv2d(input=x, weight=m.w, padding=1), weight=m.v, bias=m.c)

    return _net(forward, w=_param(4, 4, 3, 3), v=_param(5, 8), c=_param(5)), _img()


# --- in-place operations ---


@_case
def case_inplace_residual():
    """The usual += residual followed by an in-place ReLU."""

    def forward(m, x):
        y = m.a(x)
        y += x
        return m.b(F.relu(y, inplace=True))

    return _two(forward)


@_case
def case_inplace_relu_statement():
    """relu_() is a bare statement whose result is never used."""

    def forward(m, x):
        y = m.a(x)
        y.relu_()
        return m.b(y)

    return _two(forward)


@_case
def case_inplace_through_view():
    """A channel slice is scaled in place, which changes its base."""

    def forward(m, x):
        y = m.a(x)
        y[:, :2].mul_(-3.0)
        return m.b(y)

    return _two(forward)


@_case
def case_inplace_slice_assignment():
    """Part of an activation is overwritten by slice assignment."""

    def forward(m, x):
        y = m.a(x)
        y[:, :2] = y[:, :2].sigmoid()
        return m.b(y)

    return _two(forward)


@_case
def case_inplace_alias():
    """+= also changes a second name for the same tensor."""

    def forward(m, x):
        y = skip = m.a(x)
        y += x
        return m.b(y) + skip

    return _two(forward)


@_case
def case_inplace_leaky_relu():
    """LeakyReLU(inplace=True) between two convolutions."""
    return _chain(_conv(), nn.LeakyReLU(0.2, inplace=True), _conv())


# --- tracing and inputs ---


@_case
def case_branch_on_shape():
    """An if statement tests a shape that the example input settles."""
    return _two(lambda m, x: m.a(x) if x.shape[-1] % 2 == 0 else m.b(x))


@_case
def case_branch_on_data():
    """An if statement tests tensor values; no single graph is right."""
    return _two(lambda m, x: m.a(x) if x.mean() > 0 else m.b(x))


@_case
def case_optional_none():
    """An optional input is None, but a symbolic trace takes the other branch."""

    def forward(m, x, extra=None):
        y = m.a(x)
        return m.b(y if extra is None else y + extra)

    return *_two(forward), None


@_case
def case_list_input_loop():
    """forward loops over a list of feature maps."""
    return _net(lambda m, xs: [m.conv(x) for x in xs], conv=_conv()), [_img(), _img(4, 4, 4)]


@_case
def case_dict_in_dict_out():
    """The input and the output are dictionaries."""

    def forward(m, batch):
        return {"left": m.a(batch["rgb"]), "right": m.b(batch["depth"])}

    return _two(forward)[0], {"rgb": _img(), "depth": _img()}


@_case
def case_tuple_input():
    """A tuple argument is unpacked inside forward."""

    def forward(m, pair):
        x, y = pair
        return m.a(x) + m.b(y)

    return _two(forward)[0], (_img(), _img())


@_case
def case_cat_of_list_argument():
    """torch.cat gets one list-valued node instead of a literal list."""
    return _net(lambda m, xs: m.conv(torch.cat(xs, 1)), conv=_conv(8)), [_img(), _img()]


@_case
def case_len_of_tensor():
    """The builtin len() is applied to a traced tensor."""
    return _two(lambda m, x: m.a(x).reshape(len(x), -1))


@_case
def case_data_parallel():
    """The model is still wrapped in DataParallel."""
    return nn.DataParallel(nn.Sequential(_conv(), nn.ReLU())), _img()


@_case
def case_sync_batchnorm():
    """SyncBatchNorm left over from distributed training follows a conv."""
    return _chain(_conv(), nn.SyncBatchNorm(4), nn.ReLU(), _conv())


# --- values that are not float tensors ---


@_case
def case_shape_arithmetic():
    """Python ints from .shape go through add and mul."""

    def forward(m, x):
        y = m.conv(x)
        n, c, h, w = y.shape
        return m.fc(y.reshape(n, c, h * w)[:, :, : h + w])

    return _net(forward, conv=_conv(), fc=nn.Linear(16, 5)), _img()


@_case
def case_int_index_add():
    """Two int64 tensors are added and used as embedding indices."""
    model = _net(lambda m, i, j: m.fc(m.emb(i + j)), emb=nn.Embedding(12, 8), fc=nn.Linear(8, 5))
    return model, torch.randint(6, (2, 6)), torch.randint(6, (2, 6))


@_case
def case_int_cat():
    """int64 tensors are concatenated and used as embedding indices."""

    def forward(m, i, j):
        return m.fc(m.emb(torch.cat([i, j], 1)))

    model = _net(forward, emb=nn.Embedding(12, 8), fc=nn.Linear(8, 5))
    return model, torch.randint(12, (2, 3)), torch.randint(12, (2, 3))


@_case
def case_uint8_image():
    """The input is a uint8 image that the model scales itself."""
    model = _net(lambda m, x: m.conv(x * (1 / 255)), conv=_conv())
    return model, torch.randint(256, (2, 4, 8, 8), dtype=torch.uint8)


# --- awkward values ---


@_case
def case_zero_input():
    """Every calibration value is zero."""
    return nn.Sequential(_conv(), nn.ReLU(), _conv()), torch.zeros(2, 4, 8, 8)


@_case
def case_single_element():
    """Each observer sees exactly one number."""
    return nn.Sequential(nn.Linear(1, 1)), torch.tensor([[0.7]])


@_case
def case_narrow_then_wide():
    """One shared observer sees a range of 1e-9 and then a range of about 6."""
    model = _net(lambda m, x, y: m.conv(torch.cat([x, y], 1)), conv=_conv(8))
    return model, _img() * 1e-9, _img()


@_case
def case_nan_masked_later():
    """A missing sample is NaN, and the model cleans it up after the first layer."""
    model = _net(lambda m, x: m.b(torch.nan_to_num(m.a(x))), a=nn.Linear(8, 8), b=nn.Linear(8, 5))
    x = _seq()
    x[0, 0, 0] = float("nan")
    return model, x


@_case
def case_inf_clamped():
    """The input holds an inf, which clamp removes before the first conv."""
    model, x = _two(lambda m, x: m.a(x.clamp(-2, 2)))
    x[0, 0, 0, 0] = float("inf")
    return model, x


@_case
def case_empty_batch():
    """A second head receives zero proposals."""
    model = _net(lambda m, x, r: (m.a(x), m.fc(r)), a=_conv(), fc=nn.Linear(8, 5))
    return model, _img(), torch.zeros(0, 8)


@_case
def case_saturating_products():
    """Large inputs times large same-sign weights overflow 16-bit sums without VNNI."""
    fc = nn.Linear(64, 8, bias=False)
    fc.weight.data.uniform_(0.9, 1.0)
    return nn.Sequential(fc), torch.rand(4, 64) * 0.1 + 0.9


# --- cat, add, mul ---


@_case
def case_add_broadcast():
    """The smaller operand of a broadcast add comes first."""
    return _two(lambda m, x: m.b(m.pos + m.a(x)), pos=_param(1, 4, 1, 8))


@_case
def case_add_scalar():
    """A scalar shifts the tensor clear of its observed range."""
    return _two(lambda m, x: m.b(m.a(x) + 5.0))


@_case
def case_mul_negative_scalar():
    """A negative scalar on the left flips the range."""
    return _two(lambda m, x: m.b(-2.5 * m.a(x)))


@_case
def case_cat_mixed_ranges():
    """Pixel coordinates and probabilities are concatenated, then read separately."""

    def forward(m, x):
        y = torch.cat([m.a(x) * 300.0, m.b(x).sigmoid()], 1)
        return y[:, :4], y[:, 4:]

    return _two(forward)


@_case
def case_cat_with_sigmoid():
    """A fixed-range sigmoid output is the first input of a cat with a wider tensor."""
    return _two(lambda m, x: torch.cat([torch.sigmoid(m.a(x)), m.b(x)], 1))


@_case
def case_stack_two_scales():
    """torch.stack joins tensors whose ranges differ."""
    return _two(lambda m, x: torch.stack([m.a(x), m.b(x * 4)], 1))


@_case
def case_chunk_then_cat():
    """One int8 tensor is split, half is processed, and the halves are rejoined."""

    def forward(m, x):
        p, q = m.a(x).chunk(2, 1)
        return m.b(torch.cat([p, m.c(q)], 1))

    return _two(forward, c=_conv(2, 2))


# --- pooling and resizing ---


@_case
def case_maxpool_indices():
    """MaxPool2d returns a tuple that includes int64 indices."""

    def forward(m, x):
        y, where = m.pool(x)
        return m.b(m.unpool(m.a(y), where))

    model, _ = _two(forward, pool=nn.MaxPool2d(2, return_indices=True), unpool=nn.MaxUnpool2d(2))
    return model, torch.randn(2, 4, 4, 4)


@_case
def case_maxpool_indices_after_conv():
    """The tuple-returning pool takes an int8 input; only the values are used."""
    return _two(lambda m, x: m.b(m.pool(m.a(x))[0]), pool=nn.MaxPool2d(2, return_indices=True))


@_case
def case_interpolate_bilinear():
    """Bilinear resizing to a size read from another tensor."""

    def forward(m, x):
        return m.b(F.interpolate(m.a(F.avg_pool2d(x, 2)), size=x.shape[2:], mode="bilinear"))

    return _two(forward)


@_case
def case_interpolate_bicubic():
    """Bicubic resizing overshoots the range of its input."""
    return _two(lambda m, x: m.b(F.interpolate(m.a(x), scale_factor=2, mode="bicubic")))


# --- normalisation, attention, activations ---


@_case
def case_layernorm_no_affine():
    """This LayerNorm has neither weight nor bias."""
    norm = nn.LayerNorm(8, elementwise_affine=False)
    return nn.Sequential(nn.Linear(8, 8), norm, nn.Linear(8, 5)), _seq()


@_case
def case_layernorm_channels_last():
    """LayerNorm runs on a permuted conv output."""
    return _two(lambda m, x: m.norm(m.a(x).permute(0, 2, 3, 1)), norm=nn.LayerNorm(4))


@_case
def case_attention_mask_inf():
    """An additive -inf mask reaches an observed add."""
    return _attention(lambda s, k: s + k), _seq() * 2, torch.zeros(6, 6).masked_fill(_future(), -torch.inf)


@_case
def case_attention_mask_finfo_min():
    """An additive mask holds the most negative finite float."""
    return _attention(lambda s, k: s + k), _seq() * 2, _future() * torch.finfo(torch.float32).min


@_case
def case_attention_masked_fill():
    """masked_fill writes -inf where a bool mask is set."""
    return _attention(lambda s, k: s.masked_fill(k, -torch.inf)), _seq() * 2, _future()


@_case
def case_multihead_attention():
    """nn.MultiheadAttention is an opaque leaf that hides its projections."""
    mha = nn.MultiheadAttention(8, 2, batch_first=True)
    return _net(lambda m, x: m.fc(m.mha(x, x, x)[0]), mha=mha, fc=nn.Linear(8, 5)), _seq()


@_case
def case_silu_block():
    """SiLU has no int8 kernel, so each use leaves and re-enters int8."""
    return _chain(_conv(), nn.BatchNorm2d(4), nn.SiLU(inplace=True), _conv(groups=4), nn.SiLU())


@_case
def case_silu_outlier_channel():
    """One channel is 60x larger before SiLU and scaled down by the next conv."""
    first, second = _conv(), _conv()
    first.weight.data[0] *= 60
    second.weight.data[:, 0] /= 60
    return _chain(first, nn.SiLU(), second)


@_case
def case_prelu():
    """PReLU has per-channel slopes of its own."""
    act = nn.PReLU(4)
    act.weight.data = torch.tensor([0.1, 0.9, -0.5, 0.4])
    return _chain(_conv(), act, _conv())


@_case
def case_softmax_many_classes():
    """Probabilities near 1/1000 vanish at a fixed output scale of 1/256."""
    return nn.Sequential(nn.Linear(8, 1000), nn.Softmax(-1)), torch.randn(2, 8)


# --- hooks and reparametrised weights ---


@_case
def case_forward_hook():
    """A forward hook on a conv changes its output."""
    conv = _conv()
    conv.register_forward_hook(lambda mod, args, out: out * -2)
    return _chain(conv, _conv())


@_case
def case_forward_pre_hook():
    """A pre-hook changes the input of a conv that is fused with BN and ReLU."""
    conv = _conv()
    conv.register_forward_pre_hook(lambda mod, args: (args[0].flip(-1),))
    return _chain(conv, nn.BatchNorm2d(4), nn.ReLU())


@_case
def case_root_hook():
    """A forward hook sits on the top-level module, which tracing never calls."""
    model, x = _chain(_conv())
    model.register_forward_hook(lambda mod, args, out: out + 1)
    return model, x


@_case
def case_weight_norm_legacy():
    """Hook-based weight_norm leaves .weight a non-leaf tensor that deepcopy rejects."""
    return _chain(nn.utils.weight_norm(_conv()), nn.ReLU(), _conv())


@_case
def case_weight_norm_stale_bn():
    """After a checkpoint load .weight is stale until the first call; BN folds into it."""
    conv = nn.utils.weight_norm(_conv())
    conv.weight_g.data *= 3
    conv.weight = conv.weight.detach()
    return _chain(conv, nn.BatchNorm2d(4))


@_case
def case_weight_norm_deconv1d():
    """A vocoder-style parametrized transposed conv."""
    up = parametrizations.weight_norm(nn.ConvTranspose1d(6, 3, 4, stride=2, padding=1))
    return nn.Sequential(up), _seq()


@_case
def case_spectral_norm_linear():
    """A linear whose weight is divided by its largest singular value."""
    return nn.Sequential(parametrizations.spectral_norm(nn.Linear(8, 5)), nn.ReLU()), _seq()


CASES = {name[5:]: case for name, case in list(globals().items()) if name.startswith("case_")}
