"""Helpers that many test files share."""

import torch

import fxquant
from fxquant.capture.structure import cloned, leaves_of


def sqnr(expected, actual):
    noise = (expected.double() - actual.double()).square().sum()
    return float("inf") if noise == 0 else float(10 * torch.log10(expected.double().square().sum() / noise))


def prepared_on(model, inputs, mapping=None, **options):
    prepared = fxquant.prepare_fx(model, mapping, inputs, **options)
    prepared(*cloned(inputs))
    return prepared


def converted_on(model, inputs, mapping=None, backend="auto", **options):
    return fxquant.convert_fx(prepared_on(model, inputs, mapping, **options), backend=backend)


def assert_matches(model, quantized, inputs, least_db=20):
    """Same structure, shapes and dtypes as float; float outputs near, others equal."""
    with torch.no_grad():
        expected, actual = model(*cloned(inputs)), quantized(*cloned(inputs))
    assert type(actual) is type(expected)
    for want, got in zip(leaves_of(expected), leaves_of(actual), strict=True):
        if not isinstance(want, torch.Tensor):
            assert got == want
            continue
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if want.is_floating_point():
            assert sqnr(want, got) >= least_db
        else:
            assert torch.equal(got, want)


def rows_of(model):
    return {row.name: row for row in fxquant.summary(model).rows}


def stored_bytes(model):
    return sum(tensor.nbytes for tensor in model.state_dict().values())
