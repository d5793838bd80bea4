from tests.support.processes import run_python


def test_an_op_from_outside_the_package_runs_in_int8_saves_and_exports(tmp_path):
    # In a process of its own, because registering an op lasts.
    run_python(
        """
        import pickle
        from examples.custom_op import upscaler

        model, x = upscaler(), torch.rand(4, 3, 16, 16)
        for frontend in ("symbolic", "export"):
            prepared = prepared_on(model, (x,), frontend=frontend)
            native, portable = (fxquant.convert_fx(prepared, backend=name) for name in ("native", "portable"))
            (row,) = [row for row in rows_of(native).values() if row.op == "pixel_shuffle"]
            assert (row.mode, row.kernel) == ("int8", "portable Shuffle"), row
            assert torch.equal(native(x), portable(x))
            assert torch.equal(pickle.loads(pickle.dumps(native))(x), native(x))
            assert_matches(model, native, (torch.rand(1, 3, 9, 7),), 30)
        path = os.environ["FOLDER"] + "/model"
        fxquant.save(native, path)
        assert torch.equal(fxquant.load(path)(x), native(x))
        fxquant.export_onnx(native, (x,), path)
        import onnx.reference
        (y,) = (runtime := onnx.reference.ReferenceEvaluator(path)).run(None, {runtime.input_names[0]: x.numpy()})
        assert sqnr(native(x), torch.from_numpy(y)) > 50
    """,
        FOLDER=str(tmp_path),
    )
