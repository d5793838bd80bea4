"""`nn.MultiheadAttention` in terms of `F.linear`.

torch hands a marked weight its whole attention function, whose inner products would then go unseen. The parameters
are those of `F.multi_head_attention_forward`.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.core.errors import InputError


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_proj_weight: Tensor,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    *,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
    **separate: Tensor,
) -> tuple[Tensor, Tensor | None]:
    if is_causal and attn_mask is None:
        raise InputError("is_causal only describes attn_mask. Pass the mask too.")
    sources, is_batched = (query, key, value), query.dim() == 3
    if use_separate_proj_weight:
        biases = (None,) * 3 if in_proj_bias is None else in_proj_bias.chunk(3)
        parts = list(map(F.linear, sources, (separate[f"{role}_proj_weight"] for role in "qkv"), biases))
    else:  # The packed weight is one layer, so each distinct input goes through all of it.
        whole = {id(x): x for x in sources}
        whole = {place: F.linear(x, in_proj_weight, in_proj_bias) for place, x in whole.items()}
        parts = [whole[id(x)].chunk(3, -1)[index] for index, x in enumerate(sources)]

    def by_head(x: Tensor) -> Tensor:
        return x.reshape(len(x), -1, heads, width // heads).permute(1, 2, 0, 3)

    q, k, v = map(by_head, parts)
    k, v = (
        x if given is None else given.unflatten(0, (-1, heads)) for x, given in ((k, static_k), (v, static_v))
    )
    keys = k.shape[2]
    if bias_k is not None and bias_v is not None:
        k, v = (
            torch.cat((x, by_head(b).expand(len(x), -1, -1, -1)), 2) for x, b in ((k, bias_k), (v, bias_v))
        )
    if add_zero_attn:
        k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))

    masks = []
    if attn_mask is not None:
        masks.append(attn_mask if attn_mask.dim() == 2 else attn_mask.unflatten(0, (-1, heads)))
    if key_padding_mask is not None:
        masks.append(key_padding_mask.reshape(len(q), 1, 1, keys))
    mask = None
    for part in masks:
        added = (
            part
            if part.is_floating_point()
            else torch.zeros_like(part, dtype=q.dtype).masked_fill(part, -math.inf)
        )
        added = F.pad(added.to(q.dtype), (0, k.shape[2] - keys))
        mask = added if mask is None else mask + added

    shares, dropout_p = None, dropout_p if training else 0.0
    if need_weights:
        scores = q * (width // heads) ** -0.5 @ k.mT
        shares = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout_p)
        mixed = shares @ v
        shares = shares.mean(1) if average_attn_weights else shares
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout_p)
    output = F.linear(mixed.permute(2, 0, 1, 3).flatten(2), out_proj_weight, out_proj_bias)
    return (output, shares) if is_batched else (output[:, 0], None if shares is None else shares[0])
