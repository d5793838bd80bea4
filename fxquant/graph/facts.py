"""What the passes know about a node. It is kept in `node.meta`, and survives copying and pickling."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from fxquant.core.origin import Origin

_KEY = "fxquant"


@dataclass(frozen=True)
class TensorInfo:
    """A node's tensor on the example inputs."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    channels_last: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorInfo":
        is_image = tensor.dim() in (4, 5) and tensor.layout == torch.strided and not tensor.is_contiguous()
        return cls(tuple(tensor.shape), tensor.dtype, is_image and tensor.movedim(1, -1).is_contiguous())

    @property
    def rank(self) -> int:
        return len(self.shape)


@dataclass(frozen=True)
class Facts:
    name: str = ""
    """The user's name for the node; see `Origin.name`."""
    origin: Origin | None = None
    tensor: TensorInfo | None = None
    effect: bool = False
    """The node writes to, reads or views mutable state, draws random numbers or checks something.
    Such nodes are never removed, fused or lowered, and keep their order among themselves."""
    macs: int = 0
    """Multiply-adds of convs and linears, on the example inputs."""
    kernel: bool = False
    """Lowering puts the node in a region."""
    folded: tuple[str, ...] = ()
    """Names of the batch norms that are now part of this layer's weights."""
    fused: tuple[str, ...] = ()
    """The graph's names for the add and the activation that this layer's kernel applies."""
    notes: tuple[str, ...] = ()
    """Why the node is treated as it is, for reports."""
    other_macs: int = 0
    """Multiply-adds with weights in ops that are no conv or linear, such as an LSTM."""


_NO_FACTS = Facts()


def facts(node: Node) -> Facts:
    return node.meta.get(_KEY, _NO_FACTS)


def set_facts(node: Node, known: Facts) -> None:
    node.meta[_KEY] = known


def record(node: Node, **changes: Any) -> None:
    set_facts(node, replace(facts(node), **changes))


def add_notes(node: Node, *notes: str) -> None:
    record(node, notes=tuple(dict.fromkeys((*facts(node).notes, *notes))))


def name_of(node: Node) -> str:
    return facts(node).name or node.name


def tensor_of(value: object) -> TensorInfo | None:
    """What is known of an argument, if it is a node that gives a tensor."""
    return facts(value).tensor if isinstance(value, Node) else None


def shape_of(node: Node) -> tuple[int, ...]:
    """The example shape of a node that is known to give a tensor."""
    info = facts(node).tensor
    assert info is not None, f"{name_of(node)} has no recorded tensor"
    return info.shape


def is_float32(value: object) -> bool:
    info = tensor_of(value)
    return info is not None and info.dtype == torch.float32


def inherit(node: Node, source: Node, role: str) -> None:
    """Name a new node after `source`, and let it follow the same config rules."""
    name, origin = f"{name_of(source)}:{role}", facts(source).origin
    record(node, name=name, origin=origin and replace(origin, name=name))
