"""Rewrites the graph of a block with a key-value cache, so that no region is planned for the cache's length."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from fxquant.capture.structure import unpack_argument
from fxquant.graph.edits import bypass, is_constant, remove_dead_nodes, respell, upstream
from fxquant.graph.facts import facts, is_float32, record, shape_of, tensor_of
from fxquant.graph.model import Model
from fxquant.graph.registry import Call, Op, call_of, calls_of
from fxquant.ops.arithmetic import Add, Cat, Mul
from fxquant.ops.attention import Attention
from fxquant.ops.generation import ATTEND_TO_CACHE, ROTATE, CachedAttention
from fxquant.ops.indexing import Slice
from fxquant.ops.layer import LayerOp
from fxquant.ops.rewriting import rewrite
from fxquant.ops.views import Copy, Expand, Reshape, Unsqueeze


def read_cache_in_place(model: Model) -> None:
    graph = model.graph
    for node in graph.find_nodes(op="call_function", target=unpack_argument):
        node.replace_all_uses_with(node.args[0])  # the call's form vouches for the tuple of tensors
        graph.erase_node(node)
    for cat in calls_of(graph, Cat):
        if len(parts := cat["tensors"]) == 2 and _has_no_features(parts[1]) and is_float32(parts[0]):
            bypass(cat.node, parts[0])
    for add in calls_of(graph, Add):
        if operands := _rotation_in(add):
            respell(add.node, "call_function", ROTATE, *operands)
    for call in calls_of(graph, Attention):
        keys, values = (_parts(_unrepeated(call[role])) for role in ("key", "value"))
        if len(keys) == len(values) > 0 and _fits_kernel(call, keys[0]):
            arguments = call["query"], list(keys), list(values), call["attn_mask"], call["scale"]
            respell(call.node, "call_function", ATTEND_TO_CACHE, *arguments)
        elif not (keys or values):
            _repeat_heads(call)
    remove_dead_nodes(graph)
    for node in _growing(model):
        record(node, origin=None)  # which leaves it to torch


def _is_input(node: Any) -> bool:
    return isinstance(node, Node) and node.target is operator.getitem and node.args[0].op == "placeholder"  # type: ignore[union-attr]


def _cast_source(node: Node) -> Any:
    """What `node` is a float32 copy of, if it is one."""
    is_copy = node.target is torch.ops.aten.to.dtype or call_of(node, Copy)
    return node.args[0] if is_copy and _dtype(node) == torch.float32 and not facts(node).effect else None


def _uncopied(node: Node) -> Node:
    """A cast from bfloat16 loses nothing, so the kernel may do it."""
    while (source := _cast_source(node)) and (
        _dtype(source) == torch.float32 or (_dtype(source) == torch.bfloat16 and _is_input(source))
    ):
        node = source
    return node


def _dtype(node: Node) -> torch.dtype | None:
    return info.dtype if (info := tensor_of(node)) else None


def _has_no_features(node: Node) -> bool:
    """Code that turns only some features joins the others on, even if there are none. Kernels take no empty value."""
    cut = call_of(node, Slice)
    return bool(cut and type(cut["start"]) is int and cut["dim"] in (3, -1) and shape_of(node)[3:] == (0,))


def _source(call: Call | None, op: type[Op]) -> Call | None:
    return call_of(call["input"], op) if call else None


def _rotation_in(add: Call) -> tuple[Node, ...]:
    """The operands of `x * cos[:, None] + cat((-x[..., h:], x[..., :h]), -1) * sin[:, None]`, or nothing."""
    straight, turned = call_of(add["input"], Mul), call_of(add["other"], Mul)
    cat = _source(turned, Cat)
    if not (straight and turned and cat and add["alpha"] == 1 and len(cat["tensors"]) == 2):
        return ()
    x, negated = straight["input"], call_of(cat["tensors"][0], Mul)
    halves = call_of(cat["tensors"][1], Slice), _source(negated, Slice)
    angles = [call_of(product["other"], Unsqueeze) for product in (straight, turned)]
    if not (negated and negated["other"] == -1 and is_float32(x) and len(shape := shape_of(x)) == 4):
        return ()
    half = shape[3] / 2
    cuts = [
        (cut["input"], cut["dim"] % 4, cut["start"] or 0, min(cut["end"] or shape[3], shape[3]), cut["step"])
        for cut in halves
        if cut and not isinstance(cut["end"], Node)
    ]
    tables = [
        _uncopied(angle["input"])
        for angle in angles
        if angle and angle["dim"] == 1 and is_float32(angle.node) and shape_of(angle.node)[2:] == shape[2:]
    ]
    is_rotation = cuts == [(x, 3, 0, half, 1), (x, 3, half, shape[3], 1)] and cat.args.get("dim") in (3, -1)
    return (x, *tables) if is_rotation and len(tables) == 2 and shape_of(add.node) == shape else ()


def _unrepeated(node: Node) -> Node:
    """The source of `x[:, :, None].expand(b, h, n, t, d).reshape(b, h * n, t, d)`, which shares heads."""
    node = _uncopied(node)
    reshape = call_of(node, Reshape)
    expand = call_of(_uncopied(reshape["input"]), Expand) if reshape else None
    unsqueeze = _source(expand, Unsqueeze)
    if not (expand and unsqueeze and unsqueeze["dim"] == 2 and len(shape_of(unsqueeze["input"])) == 4):
        return node
    batch, heads, *rest = shape_of(unsqueeze["input"])
    count = shape_of(expand.node)[2]
    shapes = (batch, heads, count, *rest), (batch, heads * count, *rest)
    return _uncopied(unsqueeze["input"]) if (shape_of(expand.node), shape_of(node)) == shapes else node


def _parts(node: Node) -> tuple[Node, ...]:
    """The input that `node` is, or starts with, and what follows that; or nothing."""
    parts: tuple[Node, ...] = (node,)
    if (cat := call_of(node, Cat)) and cat.args.get("dim") in (2, -2) and len(cat["tensors"]) == 2:
        parts = _uncopied(cat["tensors"][0]), cat["tensors"][1]
    return parts if _is_input(_cast_source(parts[0]) or parts[0]) else ()


def _fits_kernel(call: Call, keys: Node) -> bool:
    settings = call["dropout_p"], call["is_causal"], call["scale"]
    operands = [x for x in (call["query"], call["value"], keys, call["attn_mask"]) if x is not None]
    return (
        not any(isinstance(setting, Node) for setting in settings)
        and not any(settings[:2])
        and all(len(shape_of(x)) == 4 for x in operands)
        and shape_of(call["query"])[0] == shape_of(keys)[0]
        and shape_of(call["query"])[1] % shape_of(keys)[1] == 0
        and shape_of(call["key"])[:2] == shape_of(call["value"])[:2]
    )


def _repeat_heads(call: Call) -> None:
    """The kernel for a prompt takes a key and a value for each head. A region can repeat them only by `cat`."""
    sources = [_unrepeated(call[role]) for role in ("key", "value")]
    if any(len(shape_of(x)) != 4 for x in (call["query"], *sources)):
        return
    heads = [shape_of(call["query" if call["enable_gqa"] else role])[1] for role in ("key", "value")]
    counts = [wanted // shape_of(x)[1] for wanted, x in zip(heads, sources, strict=True)]

    def attention(query: Any, pair: Any, mask: Any, dropout: Any, is_causal: Any, scale: Any) -> Any:
        key, value = (
            torch.cat([x.unsqueeze(2)] * n, 2).flatten(1, 2) for x, n in zip(pair, counts, strict=True)
        )
        return F.scaled_dot_product_attention(query, key, value, mask, dropout, is_causal, scale=scale)

    if max(counts) > 1:
        settings = (call[name] for name in ("attn_mask", "dropout_p", "is_causal", "scale"))
        rewrite(call.node, attention, call["query"], sources, *settings)


def _growing(model: Model) -> set[Node]:
    """The calls that work on the cache or make a mask for it, other than in the kernel."""

    def is_plain(node: Node) -> bool:
        return bool(tensor_of(node)) and call_of(node, (LayerOp, CachedAttention)) is None

    found: set[Node] = set()
    for node in model.graph.nodes:
        joins = (cat := call_of(node, Cat)) and cat.args.get("dim") in (2, -2) and _parts(node)
        if is_plain(node) and (joins or not found.isdisjoint(node.all_input_nodes)):
            found.add(node)
    masks = [call["mask"] for call in calls_of(model.graph, CachedAttention) if call["mask"] is not None]
    return found | {node for node in upstream(masks, is_plain) if is_plain(node) and not is_constant(node)}
