"""`fuse_modules`, for torch.ao's eager programs. fxquant finds what to fuse by itself, so nothing depends on it."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from torch import nn

from fxquant.api.checks import check_module
from fxquant.capture.copies import copy_model
from fxquant.core.errors import ConfigError
from fxquant.core.torch_private.graphs import BatchNormBase, has_forward_hooks
from fxquant.eager.modules import Fused

M = TypeVar("M", bound=nn.Module)
_CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def fuse_modules(
    model: M,
    modules_to_fuse: Sequence[Any],
    inplace: bool = False,
    fuser_func: Callable[..., Sequence[nn.Module]] | None = None,
    fuse_custom_config_dict: Mapping[str, Any] | None = None,
) -> M:
    """In each list of paths, the first module becomes all of them in one, and the others `nn.Identity`.

    A batch norm in eval mode is folded into the layer before it.
    """
    return _fuse(model, modules_to_fuse, inplace, fuser_func, fuse_custom_config_dict or {}, False)


def fuse_modules_qat(
    model: M,
    modules_to_fuse: Sequence[Any],
    inplace: bool = False,
    fuser_func: Callable[..., Sequence[nn.Module]] | None = None,
    fuse_custom_config_dict: Mapping[str, Any] | None = None,
) -> M:
    """Like `fuse_modules`, but batch norms go on training, until `freeze_bn_stats`."""
    return _fuse(model, modules_to_fuse, inplace, fuser_func, fuse_custom_config_dict or {}, True)


def _fuse(
    model: Any, groups: Sequence[Any], inplace: bool, fuser: Any, custom: Mapping[str, Any], trains: bool
) -> Any:
    model = check_module(model) if inplace else copy_model(check_module(model))
    methods, new = custom.get("additional_fuser_method_mapping", {}), dict[str, Any]()
    for paths in [groups] if all(isinstance(path, str) for path in groups) and groups else groups:
        try:
            parts = [model.get_submodule(path) for path in paths]
        except AttributeError as error:
            raise ConfigError(
                f"{list(paths)} cannot be fused: {error}. Use the paths of named_modules()."
            ) from error
        if fuser is not None:
            made = fuser(parts, trains, methods)
        else:
            method = methods.get(tuple(map(type, parts)))
            made = [method(trains, *parts) if method else _fused(parts, trains)]
            made += [nn.Identity().train(part.training) for part in parts[1:]]
        new.update(zip(paths, made, strict=True))
    for path, module in new.items():
        parent, _, name = path.rpartition(".")
        setattr(model.get_submodule(parent), name, module)
    return model


def _fused(parts: list[Any], trains: bool) -> nn.Module:
    layer, *rest = parts
    norm = rest[0] if rest and isinstance(rest[0], BatchNormBase) and not trains else None
    is_plain = type(layer) in (nn.Linear, *_CONVS, *_TRANSPOSED) and not any(
        map(has_forward_hooks, parts[:2])
    )
    if norm is not None and is_plain and not norm.training and norm.running_mean is not None:
        if isinstance(layer, nn.Linear):
            parts = [nn.utils.fuse_linear_bn_eval(copy.deepcopy(layer).eval(), norm), *rest[1:]]
        elif isinstance(layer, _CONVS) or layer.groups == 1:
            parts = [
                nn.utils.fuse_conv_bn_eval(copy.deepcopy(layer).eval(), norm, layer.transposed),
                *rest[1:],
            ]
    fused = Fused(*parts)
    fused.training = layer.training
    return parts[0] if len(parts) == 1 else fused
