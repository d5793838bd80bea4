"""Export does no reasoning about sizes that the graph has no use for."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental import symbolic_shapes

import fxquant
from fxquant.core.errors import InputError
from fxquant.core.torch_private import exporting
from tests.support.checks import assert_matches
from tests.support.nets import conv, image, net


def sizes_read(prepared):
    return {node.args[1] for node in prepared.graph.nodes if node.target is torch.ops.aten.sym_size.int}


@pytest.mark.parametrize(("window", "other"), [(6, None), (12, 12)])
def test_a_size_with_only_one_possible_value_is_a_constant(window, other):
    def forward(m, x):
        assert x.shape[2] % 4 == 0 and x.shape[2] > 4 and x.shape[2] < 2 * window
        return m.conv(x).reshape(x.shape[0], -1, x.shape[2] // 2, x.shape[3])

    model = net(forward, conv=conv())
    prepared = fxquant.prepare_fx(model, None, (image(4, 8, 8),), frontend="export")
    assert (2 in sizes_read(prepared)) == bool(other)
    assert_matches(model, prepared, (image(4, other or 8, 5, batch=3),), 90)
    with pytest.raises(InputError, match=r"x.shape\[2\].*test_export_effort.py"):
        prepared(image(4, 10, 8))


def test_no_proof_is_tried_for_exports_own_records(monkeypatch):
    def forward(m, x):
        padded = F.pad(m.conv(x), (0, -x.shape[3] % 3))
        return padded.unflatten(3, (-1, 3)).flip(4).flatten(3)[..., : x.shape[3]].transpose(1, 3)

    model, prove, proofs = net(forward, conv=conv()), symbolic_shapes.ShapeEnv._maybe_evaluate_static, []

    def counted(*args, **kwargs):
        proofs[-1] += 1
        return prove(*args, **kwargs)

    def prepare():
        proofs.append(0)
        return fxquant.prepare_fx(model, None, (image(),), frontend="export")

    counted.cache_clear = prove.cache_clear
    monkeypatch.setattr(symbolic_shapes.ShapeEnv, "_maybe_evaluate_static", counted)
    quick = prepare()
    monkeypatch.setattr(exporting, "_is_bookkeeping", lambda: False)
    assert prepare().code == quick.code and proofs[0] < 0.9 * proofs[1]
    assert_matches(model, quick, (image(4, 5, 11, batch=3),), 90)
