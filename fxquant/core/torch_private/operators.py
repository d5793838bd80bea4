"""Private torch functions that captured graphs call, and the registry of output containers."""

from typing import Any

import torch
from torch.utils import _pytree


def renamed_functions() -> dict[str, Any]:
    """Each under the name that saved models give it, which stays when torch's changes."""
    aten = torch.ops.aten
    return {
        "fxquant.assert": torch._assert,
        "fxquant.assert_scalar": aten._assert_scalar.default,
        "fxquant.assert_tensor": aten._assert_async.msg,
        "fxquant.assert_metadata": aten._assert_tensor_metadata.default,
        "fxquant.batch_norm": aten._native_batch_norm_legit_no_training.default,
        "fxquant.item": aten._local_scalar_dense.default,
        "fxquant.log_softmax": aten._log_softmax.default,
        "fxquant.softmax": aten._softmax.default,
        "fxquant.to_copy": aten._to_copy.default,
        "fxquant.upsample_bicubic2d_antialias": aten._upsample_bicubic2d_aa.vec,
        "fxquant.upsample_bilinear2d_antialias": aten._upsample_bilinear2d_aa.vec,
        "fxquant.upsample_nearest_exact1d": aten._upsample_nearest_exact1d.vec,
        "fxquant.upsample_nearest_exact2d": aten._upsample_nearest_exact2d.vec,
        "fxquant.upsample_nearest_exact3d": aten._upsample_nearest_exact3d.vec,
        "fxquant.view": aten._unsafe_view.default,  # unsafe for autograd only; it checks sizes as view does
        "fxquant.weight_norm": aten._weight_norm.default,
    }


def register_dict_subclass(cls: type, name: str) -> None:
    """Let torch.export look inside instances of `cls`."""
    _pytree.register_pytree_node(
        cls,
        lambda mapping: (list(mapping.values()), list(mapping)),
        lambda values, keys: cls(zip(keys, values, strict=True)),
        serialized_type_name=name,
        flatten_with_keys_fn=lambda mapping: (
            [(_pytree.MappingKey(key), value) for key, value in mapping.items()],
            list(mapping),
        ),
    )
