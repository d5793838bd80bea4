"""`nn.TransformerEncoder` gives zeros at padded positions when it runs on nested tensors, as it does in
inference. Export sees only the ordinary path, so the zeros are put back."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn


@contextlib.contextmanager
def noting_nested_encoders(model: nn.Module, paths: set[str]) -> Iterator[None]:
    """Adds the path of each encoder that runs on nested tensors. A hook would turn that path off."""

    def watch(path: str, layer: nn.Module) -> None:
        forward = layer.forward

        def watched(src: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            paths.update([path] if src.is_nested else [])
            return forward(src, *args, **kwargs)

        layer.forward = watched

    encoders = {path: m for path, m in model.named_modules() if isinstance(m, nn.TransformerEncoder)}
    layers = {
        path: m.layers[0] for path, m in encoders.items() if m.layers and "forward" not in vars(m.layers[0])
    }
    for path, layer in layers.items():
        watch(path, layer)
    try:
        yield
    finally:
        for layer in layers.values():
            vars(layer).pop("forward", None)


def zero_padded_positions(model: nn.Module, paths: set[str]) -> nn.Module:
    for path in paths:
        encoder: Any = model.get_submodule(path)
        encoder.layers[-1].register_forward_hook(_zero_padding, with_kwargs=True)
    return model


def _zero_padding(layer: nn.Module, args: Any, kwargs: dict[str, Any], output: torch.Tensor) -> torch.Tensor:
    if kwargs.get("src_key_padding_mask") is None or kwargs.get("src_mask") is not None:
        return output
    padded = kwargs["src_key_padding_mask"] != 0
    is_all_at_the_end = (padded == (padded.cumsum(1) > 0)).all()  # torch nests only such batches
    return output.masked_fill((padded & is_all_at_the_end).unsqueeze(-1), 0)
