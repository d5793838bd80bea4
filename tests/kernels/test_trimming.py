import pytest
import torch

from fxquant import steps
from fxquant.backends import trimming
from fxquant.backends.executor import Executable
from fxquant.core.errors import InputError
from fxquant.program import shapes
from fxquant.program.formats import Quant
from fxquant.program.program import Program


def head(index, outputs=("y",)):
    """A residual block and a choice of one token, as a transformer ends."""
    generator = torch.Generator().manual_seed(0)
    constants = {
        "w": torch.randint(-127, 128, (8, 8), dtype=torch.int8, generator=generator),
        "s": torch.full((8,), 0.01),
    }
    weight = steps.Weight("w", "s", (8, 8))
    chain = (
        steps.Convert(name="round", inputs=("x",), output="q"),
        steps.Linear(name="up", inputs=("q",), output="a", mode="static", weight=weight),
        steps.Linear(name="down", inputs=("a", "x"), output="b", mode="dynamic", weight=weight),
        steps.Binary(name="shift", inputs=("b", "offset"), output="c", op="add"),
        steps.Slice(name="all", inputs=("c",), output="d", axis=0),
        steps.Select(name="token", inputs=("d",), output="y", axis=1, index=index),
    )
    return Program(("x", "offset"), outputs, chain, {"q": Quant(0.03, 128)}), constants


@pytest.mark.parametrize("index", [0, -1, 2])
@pytest.mark.parametrize("outputs", [("y",), ("y", "a")])
def test_results_stay_the_same_at_every_rank(index, outputs):
    fast, slow = (Executable(*head(index, outputs), backend) for backend in ("native", "portable"))
    for x, offset in [
        ((2, 5, 8), (5, 8)),
        ((2, 5, 8), (8,)),
        ((2, 1, 8), (2, 5, 1)),
        ((3, 8), ()),
        ((2, 3, 4, 8), (4, 8)),
    ]:
        inputs = [torch.randn(x), torch.randn(offset)]
        torch.testing.assert_close(fast(inputs), slow(inputs), rtol=0, atol=0)
    assert fast.kernels().keys() == slow.kernels().keys()


def test_layers_compute_one_token():
    program, constants = head(0)
    sizes = [(2, 5, 8), (5, 8)]
    ranks = {name: len(shape) for name, shape in shapes.infer(program, constants, sizes).items()}
    assert shapes.infer(trimming.trimmed(program, ranks), constants, sizes)["a"] == (2, 1, 8)


def test_a_misfit_in_the_unread_rows_is_still_an_error():
    with pytest.raises(InputError, match="shift"):
        Executable(*head(0), "native")([torch.randn(2, 5, 8), torch.randn(4, 8)])
