"""torch's own switches act on a prepared model as fxquant's do."""

import pytest
import torch

import fxquant
from tests.support.nets import image
from tests.support.training import block, prepare


def by_apply(model, switch):
    model.apply(switch)


def in_a_loop(model, switch):
    for module in model.modules():
        switch(module)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("use", [by_apply, in_a_loop])
@pytest.mark.parametrize(
    ("package", "off", "on"),
    [
        ("torch.ao.quantization", "disable_observer", "enable_observer"),
        ("torch.ao.quantization", "disable_fake_quant", "enable_fake_quant"),
        ("torch.ao.nn.intrinsic.qat", "freeze_bn_stats", "update_bn_stats"),
    ],
)
def test_each_of_torchs_switches_does_what_ours_does(package, off, on, use):
    theirs, model, x = pytest.importorskip(package), block(), image(3)
    switched, expected, untouched = (prepare(model, x) for _ in range(3))
    for each in (switched, expected, untouched):
        each(x)
    for name, data in ((off, 3 * x), (on, 5 * x)):
        use(switched, getattr(theirs, name))
        expected.apply(getattr(fxquant, name))
        result = switched(data)
        assert torch.equal(result, expected(data))
        assert name == on or not torch.equal(result, untouched(data))


def test_a_switch_from_a_package_that_is_loaded_later_is_known_by_its_name():
    def disable_observer(module):
        """Knows only its own package's classes."""

    disable_observer.__module__ = "torchao.quantization.pt2e.fake_quantize"
    prepared, x = prepare(block().eval(), image(3)), image(3)
    before = prepared(x)
    prepared.apply(disable_observer)(9 * x)
    assert torch.equal(prepared(x), before)


def test_dynamic_rounding_is_switched_off_too():
    model, x = block().eval(), image(3)
    prepared = prepare(model, x, mapping=fxquant.get_default_qconfig_mapping(mode="dynamic"))
    assert not torch.equal(prepared(x), model(x))
    torch.testing.assert_close(prepared.apply(fxquant.disable_fake_quant)(x), model(x))
