"""Each test has a process of its own, because registering an op lasts."""

import pytest

from tests.support.processes import run_python


@pytest.mark.parametrize(
    ("imports", "op", "step"),
    [
        ("examples.custom_op import Flip as Op, Mirrored as build", "flip", "Reverse"),
        (
            "tests.io.fixtures.custom_op_v1 import PixelShuffle as Op, upscaler as build",
            "pixel_shuffle",
            "Shuffle",
        ),
    ],
    ids=["methods", "the decorators of version 0.1"],
)
def test_an_op_from_outside_the_package_runs_in_int8_saves_and_exports(imports, op, step, tmp_path):
    run_python(
        f"""
        import pathlib, pickle
        from {imports}
        from tests.support.conformance import check_op

        check_op(Op(), pathlib.Path(os.environ["FOLDER"]))

        model, x = build().eval(), torch.rand(4, 3, 16, 16)
        for frontend in ("symbolic", "export"):
            prepared = prepared_on(model, (x,), frontend=frontend)
            native, portable = (fxquant.convert_fx(prepared, backend=name) for name in ("native", "portable"))
            (row,) = [row for row in rows_of(native).values() if row.op == {op!r}]
            assert (row.mode, row.kernel) == ("int8", "portable {step}"), row
            assert torch.equal(native(x), portable(x))
            assert torch.equal(pickle.loads(pickle.dumps(native))(x), native(x))
            assert_matches(model, native, (torch.rand(1, 3, 9, 7),), 30)
    """,
        FOLDER=str(tmp_path),
    )


def test_state_from_before_an_op_had_a_kernel_gives_the_same_answers():
    """With a pixel shuffle the state lists what it covers. Without one it is as version 0.1 wrote it."""
    run_python(
        """
        import warnings
        warnings.simplefilter("ignore")

        def forward(m, x):
            y = m.first(x).relu()
            y = m.last(torch.nn.functional.avg_pool2d(y + m.second(y), 2).flip(-1))
            return m.shuffle(y).flip(-2).sigmoid()

        x, stored = torch.randn(4, 4, 8, 8), []
        for shuffle in (torch.nn.PixelShuffle(2), torch.nn.Identity()):
            model = net(forward, first=conv(), second=conv(), last=conv(), shuffle=shuffle)
            prepared = prepared_on(model, (x,))
            converted = fxquant.convert_fx(prepared)
            observers = fxquant.get_observer_state_dict(prepared)
            stored.append((model, observers, prepared.state_dict(), converted.state_dict(), converted(x)))

        import examples.custom_op

        for model, observers, prepared_state, converted_state, expected in stored:
            assert not torch.equal(fxquant.convert_fx(prepared_on(model, (x,)))(x), expected), "no change"
            one, other, third = (fxquant.prepare_fx(model, None, (x,)) for _ in range(3))
            assert fxquant.load_observer_state_dict(one, observers).missing == []
            other.load_state_dict(prepared_state)
            one, other, third = map(fxquant.convert_fx, (one, other, third))
            third.load_state_dict(converted_state)
            assert all(torch.equal(each(x), expected) for each in (one, other, third))
    """
    )
