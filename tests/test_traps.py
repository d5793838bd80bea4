"""Every trap, as the docstring of `tests/support/traps.py` says."""

import pytest
import torch

import fxquant
from fxquant.core.errors import CaptureError
from tests.support.checks import assert_matches, prepared_on
from tests.support.strict import no_fallback  # noqa: F401
from tests.support.traps import CASES

NEED_EXPORT = ("branch_on_shape", "len_of_tensor", "multihead_attention")
LEAST_DB = 33
"""The worst cases, of masked attention, give 35 dB; most give over 40."""
RUNS = [
    (name, frontend)
    for name in CASES
    for frontend in ("auto", "export")
    if name != "branch_on_data" and not (frontend == "export" and name in NEED_EXPORT)
]


@pytest.mark.parametrize(("name", "frontend"), RUNS)
def test_trap(name, frontend):
    model, inputs = CASES[name]()
    prepared = prepared_on(model, inputs, frontend=frontend)
    assert prepared.meta["frontend"] == (
        "export" if frontend == "export" or name in NEED_EXPORT else "symbolic"
    )
    reference = fxquant.convert_to_reference_fx(prepared)
    assert_matches(model, reference, inputs, LEAST_DB)
    lowered = {backend: fxquant.lower_fx(reference, backend=backend) for backend in ("portable", "native")}
    for backend, quantized in lowered.items():
        assert_matches(model, quantized, inputs, LEAST_DB)
        summary = fxquant.summary(quantized)
        assert summary.int8_share == 1
        assert {row.kernel.split()[0] for row in summary.rows if row.macs} == {backend}
    assert_matches(lowered["portable"], lowered["native"], inputs, 60)


@pytest.mark.parametrize("frontend", ["auto", "symbolic", "export"])
def test_a_branch_on_data_is_refused_with_its_line(frontend):
    model, inputs = CASES["branch_on_data"]()
    with pytest.raises(CaptureError, match=r"traps\.py:\d+ .*if x\.mean\(\) > 0"):
        fxquant.prepare_fx(model, None, inputs, frontend=frontend)


def test_a_branch_on_shape_is_checked_on_each_call():
    model, inputs = CASES["branch_on_shape"]()
    quantized = fxquant.convert_fx(prepared_on(model, inputs))
    assert_matches(model, quantized, (torch.randn(1, 4, 5, 6),), 25)
    with pytest.raises(fxquant.FxQuantError, match=r"x.shape\[3\] % 2.*traps\.py"):
        quantized(torch.randn(2, 4, 8, 7))
