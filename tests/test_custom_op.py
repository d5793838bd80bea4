from tests.support.processes import run_python


def test_an_op_from_outside_the_package_runs_in_int8_saves_and_exports(tmp_path):
    # In a process of its own, because registering an op lasts.
    run_python(
        """
        import pathlib, pickle
        from examples.custom_op import PixelShuffle, upscaler
        from tests.support.conformance import check_op

        check_op(PixelShuffle(), pathlib.Path(os.environ["FOLDER"]))

        model, x = upscaler(), torch.rand(4, 3, 16, 16)
        for frontend in ("symbolic", "export"):
            prepared = prepared_on(model, (x,), frontend=frontend)
            native, portable = (fxquant.convert_fx(prepared, backend=name) for name in ("native", "portable"))
            (row,) = [row for row in rows_of(native).values() if row.op == "pixel_shuffle"]
            assert (row.mode, row.kernel) == ("int8", "portable Shuffle"), row
            assert torch.equal(native(x), portable(x))
            assert torch.equal(pickle.loads(pickle.dumps(native))(x), native(x))
            assert_matches(model, native, (torch.rand(1, 3, 9, 7),), 30)
    """,
        FOLDER=str(tmp_path),
    )
