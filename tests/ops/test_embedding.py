import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from tests.support.checks import assert_matches, converted_on, sqnr, stored_bytes
from tests.support.nets import net


def lookup(functional=False):
    def forward(m, i):
        return m.fc(F.embedding(i, m.table.weight) if functional else m.table(i))

    return net(forward, table=nn.Embedding(500, 64), fc=nn.Linear(64, 4)), (torch.randint(500, (2, 6)),)


@pytest.mark.parametrize("frontend", ["symbolic", "export"])
@pytest.mark.parametrize("functional", [False, True])
@pytest.mark.parametrize(("bits", "least_db", "most_bytes"), [(8, 35, 0.3), (4, 14, 0.22)])
def test_weight_only_shrinks_the_table(bits, least_db, most_bytes, functional, frontend, backend):
    model, inputs = lookup(functional)
    mapping = fxquant.QConfigMapping().set_global(
        fxquant.get_default_qconfig(mode="weight_only", weight_bits=bits)
    )
    reference = fxquant.convert_to_reference_fx(fxquant.prepare_fx(model, mapping, inputs, frontend=frontend))
    quantized = fxquant.lower_fx(reference, backend=backend)
    assert stored_bytes(quantized) < most_bytes * stored_bytes(model)
    assert sqnr(reference(*inputs).detach(), quantized(*inputs)) > 80
    assert_matches(model, quantized, (torch.randint(500, (3, 9)),), least_db)


def test_other_modes_keep_the_table_exact():
    model, inputs = lookup()
    assert torch.equal(converted_on(model, inputs).table.weight, model.table.weight)


def test_summary_says_that_only_the_table_is_quantized():
    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 8)).eval()
    mapping = fxquant.QConfigMapping().set_global(fxquant.float_qparams_weight_only_qconfig)
    prepared = fxquant.prepare_fx(model, mapping, (torch.randint(20, (2, 3)),))
    for stage in (prepared, fxquant.convert_to_reference_fx(prepared), fxquant.convert_fx(prepared)):
        table, linear = fxquant.summary(stage).rows
        assert (table.mode, linear.mode) == ("weight_only", "float")
        assert linear.notes == ("its config suits only embedding tables",)
