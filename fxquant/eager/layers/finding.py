"""Which of a model's parameters may be layers' weights, and what the config asks for each."""

import inspect
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import nn

from fxquant.capture.copies import paths_and_aliases
from fxquant.config.mapping import as_mapping
from fxquant.config.resolve import resolve
from fxquant.config.scheme import Scheme
from fxquant.core.origin import Origin
from fxquant.core.torch_private.modules import parameter_table
from fxquant.eager.layers.marked import Quantizer, Slot, slots_in
from fxquant.eager.layers.uses import EMBEDDING, LINEAR, RECURRENT, Form
from fxquant.ops.recurrent import MODULES, Recurrence

_CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_TABLES = (nn.Embedding, nn.EmbeddingBag)
_WITHOUT_LAYERS = (nn.LayerNorm, nn.Bilinear)
"""Their code takes no product that `uses` knows."""
_SEQUENCES = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
"""A child of ours would count among their items."""


class Candidate(NamedTuple):
    slots: list[Slot]
    """Several if the weight is tied. The first gets the quantizer."""
    form: Form | None
    """What its module's class says, if anything."""
    scheme: Scheme | None

    @property
    def slot(self) -> Slot:
        return self.slots[0]


def ties_in(model: nn.Module) -> list[list[Slot]]:
    """The slots of each matrix or kernel. A table that is tied to a head follows it, unless its lookups write to it."""
    inner = {
        id(part) for module in model.modules() if isinstance(module, Quantizer) for part in module.modules()
    }
    by_weight = defaultdict[int, list[Slot]](list)
    for slot in slots_in(model):
        weight, is_barred = slot.weight, isinstance(slot.module, _WITHOUT_LAYERS + _SEQUENCES)
        if 2 <= weight.dim() <= 5 and weight.is_floating_point() and weight.numel() and not is_barred:
            by_weight[id(weight)] += [] if id(slot.module) in inner else [slot]
    return [_head_first(slots) for slots in by_weight.values() if slots]


def _head_first(slots: list[Slot]) -> list[Slot]:
    heads = [slot for slot in slots if not isinstance(slot.module, _TABLES)]
    tables = [slot for slot in slots if slot not in heads]
    return heads + [slot for slot in tables if not heads or slot.module.max_norm is None]


def candidates_in(model: nn.Module, mapping: Any) -> list[Candidate]:
    ties, origins, counts = ties_in(model), list[Origin](), Counter[tuple[str, type]]()
    forms = [form_of(slots[0]) for slots in ties]
    for (slot, *_), form in zip(ties, forms, strict=True):
        kind, place = type(slot.module), (slot.path.rpartition(".")[0], type(slot.module))
        spellings = (kind, *_spellings(slot, form))
        counts[place] += not (form == RECURRENT and origins and origins[-1].path == slot.path)
        origins.append(Origin(slot.name, "module", slot.path, kind, spellings, counts[place] - 1))
    schemes = resolve(mapping, origins, *paths_and_aliases(model))
    return [
        Candidate(slots, form, _fitting(schemes[origin.name], form))
        for slots, form, origin in zip(ties, forms, origins, strict=True)
    ]


def asked_in_vain(model: nn.Module, mapping: Any) -> list[str]:
    """The paths of modules that have no kernel, and for which the config asks for one."""
    parts = {path: part for path, part in model.named_modules() if isinstance(part, nn.Bilinear)}
    origins = [Origin(path, "module", path, type(part), (type(part),), 0) for path, part in parts.items()]
    schemes = (
        resolve(as_mapping(mapping).allow_unmatched(), origins, *paths_and_aliases(model)) if parts else {}
    )
    return [path or "the model" for path in parts if _fitting(schemes[path], LINEAR)]


def form_of(slot: Slot) -> Form | None:
    module, is_matrix = slot.module, slot.weight.dim() == 2
    if isinstance(module, nn.MultiheadAttention) and is_matrix:
        return LINEAR
    if isinstance(module, MODULES):
        # One call takes all the matrices, so one that is computed, as by weight dropout, leaves them all in float.
        names = [name for name, _ in Recurrence.of_module(module, []).products]
        return RECURRENT if slot.attribute in names and set(names) <= parameter_table(module).keys() else None
    if slot.attribute != "weight":
        return None
    if isinstance(module, _CONVS):
        return Form("conv_transpose" if module.transposed else "conv", groups=int(module.groups))
    if isinstance(module, (nn.Linear, *_TABLES)):
        return LINEAR if isinstance(module, nn.Linear) else EMBEDDING
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return Form("linear", flipped=True) if is_matrix and code and "addmm" in code.co_names else None


def _spellings(slot: Slot, form: Form | None) -> tuple[object, ...]:
    """torch's class and function for such a layer. A rule for either covers it, whatever its module's class is."""
    module, rank = slot.module, slot.weight.dim() - 2
    if isinstance(module, MODULES):
        return tuple(kind for kind in MODULES if isinstance(module, kind))
    if form == EMBEDDING:
        is_bag = isinstance(module, nn.EmbeddingBag)
        return (nn.EmbeddingBag, F.embedding_bag) if is_bag else (nn.Embedding, F.embedding)
    if rank == 0:
        return nn.Linear, F.linear
    is_transposed = form is not None and form.kind == "conv_transpose"
    return _CONVS[3 * is_transposed + rank - 1], getattr(F, f"conv{'_transpose' * is_transposed}{rank}d")


def _fitting(scheme: Scheme | None, form: Form | None) -> Scheme | None:
    if scheme is None or scheme.weight_bits is None or (scheme.embeddings_only and form != EMBEDDING):
        return None
    return scheme
