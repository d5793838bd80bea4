import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import fxquant
from fxquant.cli import main
from tests.support.checks import sqnr

pytestmark = pytest.mark.usefixtures("workplace")
MODELS = Path(__file__).with_name("own_models.py")
NET = f"{MODELS}:picture_net"


def test_quantize_then_inspect_and_bench_the_saved_model(run):
    Path("int8.json").write_text('{"module_name": {"0": null}}')
    result = run(
        "quantize MODEL --data inputs.npy --samples 8 --config int8.json -o net.fxq --report net.html"
    )
    assert (result["calibration_samples"], result["eval_samples"]) == (8, 4)
    assert result["files"] == ["net.fxq", "net.html"]
    assert result["output_sqnr"] > 25
    assert [(row["name"], row["mode"] == "float") for row in result["layers"]] == [("2", False), ("0", True)]
    assert "Calibrating" in run.errors

    result = run("inspect net.fxq --graph graph.txt --float MODEL --data inputs.npy --report again.html")
    assert 0 < result["int8_share"] < 1
    assert result["output_sqnr"] > 25
    assert "its config is None" in Path("graph.txt").read_text()
    assert "<h1>net.fxq</h1>" in Path("again.html").read_text()

    result = run("bench net.fxq --float MODEL --batch-size 2 --repeats 2")
    assert {row["name"]: row["macs"] for row in result["rows"]}["2"] == 2 * 36 * 4 * 72
    assert min(result["float_ms"], result["int8_ms"], result["wall_ms"]) > 0


def test_the_saved_model_has_the_checkpoints_weights(run):
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.Conv2d(8, 4, 3), torch.nn.AdaptiveAvgPool2d(1)
    )
    model[2].weight.data.normal_()
    torch.save({"epoch": 3, "state_dict": model.state_dict(prefix="module.")}, "best.pt")
    run("quantize MODEL --weights best.pt --data inputs.npy -o net.fxq --no-check -q")
    x = torch.from_numpy(np.load("inputs.npy")).float()
    with torch.no_grad():
        assert sqnr(model(x), fxquant.load("net.fxq")(x)) > 25
    assert "Calibrating" not in run.errors


def test_a_poor_result_is_warned_of_and_fails_min_sqnr(run):
    np.save("faint.npy", np.load("inputs.npy") / 1000)
    line = "quantize MODEL --data faint.npy --eval-data inputs.npy --mode static -o net.fxq"
    Path("net.fxq").write_text("earlier")
    result = run(f"{line} --min-sqnr 20 --report net.html", f"{MODELS}:plain_net", code=1)
    assert result["output_sqnr"] < 3
    assert "below --min-sqnr 20" in run.errors.splitlines()[-1]
    assert (result["files"], Path("net.fxq").read_text()) == (["net.html"], "earlier")

    assert run(line, f"{MODELS}:plain_net")["files"] == ["net.fxq"]
    assert "which is poor" in run.errors
    run("inspect net.fxq --float MODEL --data inputs.npy --min-sqnr 20", f"{MODELS}:plain_net", code=1)
    run("inspect net.fxq --float MODEL --data faint.npy --min-sqnr 20", f"{MODELS}:plain_net")
    assert "warning" not in run.errors


def test_min_sqnr_holds_for_a_small_output_beside_a_large_one(run):
    result = run("quantize MODEL --data inputs.npy -o net.fxq --min-sqnr 20", f"{MODELS}:TwoOutputs", code=1)
    assert result["output_sqnr"] > 30
    assert [output["sqnr"] > 20 for output in result["outputs"]] == [True, False]
    assert "output[1] has an SQNR" in run.errors.splitlines()[-1]


def test_a_model_that_is_no_single_graph_keeps_its_class(run, capsys):
    model = f"{MODELS}:Branching"
    result = run("quantize MODEL --model-arg width=6 --data inputs.npy -o net.fxq", model)
    assert (result["keeps_class"], result["int8_share"]) == (True, 1)
    assert result["output_sqnr"] > 25
    assert run("inspect net.fxq --float MODEL --model-arg width=6", model)["int8_share"] == 1
    line = "bench net.fxq --float MODEL --model-arg width=6 --shape 1x3x9x9 --repeats 1"
    assert run(line, model)["ms_by_kind"]["int8"] > 0
    assert main(["inspect", "net.fxq"]) == 1
    assert "Add --float" in capsys.readouterr().err


def test_onnx_is_written_beside_the_model_for_its_runtime(run):
    runtime = pytest.importorskip("onnxruntime")
    run("quantize MODEL --data inputs.npy -o net.fxq --onnx net.onnx --runtime tensorrt --no-check")
    x, session = np.load("inputs.npy").astype(np.float32), runtime.InferenceSession("net.onnx")
    assert session.run(None, {session.get_inputs()[0].name: x})[0].shape == (12, 4, 1, 1)
    assert session.get_modelmeta().custom_metadata_map["fxquant.runtime"] == "tensorrt"


def test_a_damaged_picture_is_named_and_skipped(run):
    Path("photos/cut.jpg").write_bytes(Path("photos/cats/0.JPG").read_bytes()[:700])
    result = run("quantize MODEL --data photos --image-size 16 -o net.fxq")
    assert result["calibration_samples"] == 3
    assert "cut.jpg" in run.errors


def test_text_goes_through_the_models_own_preprocessing(run):
    Path("lines.txt").write_bytes(b"\xef\xbb\xbfone\r\n\r\ntwo words\r\nthree\r\n")
    result = run("quantize MODEL --data lines.txt -o net.fxq --mode dynamic", f"{MODELS}:text_net")
    assert (result["calibration_samples"], result["int8_share"]) == (3, 1)
    assert {row["mode"] for row in result["layers"] if row["op"] == "linear"} == {"dynamic"}


def test_a_float_model_is_inspected_and_timed_without_data(run):
    assert [row["fused"] for row in run("inspect MODEL --shape 1x3x9x9")["rows"] if row["macs"]] == [
        ["1"],
        [],
    ]
    assert run("bench MODEL --shape 1,3,9,9 --repeats 1")["ms_by_kind"]["int8"] > 0


@pytest.mark.parametrize("name", ["timm:test_resnet", "torchvision:squeezenet1_1"])
def test_library_models_bring_their_preprocessing(run, name):
    pytest.importorskip(name.partition(":")[0])
    result = run("inspect MODEL --random-weights --data photos --batch-size 1 --graph graph.json", name)
    assert result["int8_share"] == 1
    size = 160 if name.startswith("timm") else 224
    assert json.loads(Path("graph.json").read_text())["nodes"][0]["shape"] == [1, 3, size, size]


def test_a_hugging_face_folder_brings_its_tokenizer(run):
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
    transformers.DistilBertTokenizer({word: n for n, word in enumerate(words)}).save_pretrained("bert")
    config = transformers.DistilBertConfig(vocab_size=8, dim=16, n_layers=1, n_heads=2, hidden_dim=32)
    transformers.DistilBertForSequenceClassification(config).save_pretrained("bert")
    Path("reviews.tsv").write_text("sentence\tlabel\ngood film\t1\nbad\t0\nbad bad film\t0\n")
    result = run("quantize MODEL --data reviews.tsv -o bert.fxq", "bert")
    assert (result["calibration_samples"], result["int8_share"]) == (3, 1)
    assert result["output_sqnr"] > 20
    assert run("bench bert.fxq --repeats 1")["ms_by_kind"]["int8"] > 0


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (NET, "--data missing", "missing does not exist"),
        (NET, "--data empty", "holds no picture"),
        (NET, "--data typo.json", "no tokenizer"),
        (NET, "--data wrong.npy", "fails on the example"),
        (NET, "--data inputs.npy --config typo.json", "Nearest: 'module_name'"),
        (NET, "--data inputs.npy --weights inputs.npy", "state_dict"),
        (NET, "--data inputs.npy --report nowhere/report.html", "does not exist"),
        (NET, "--data inputs.npy --report inputs.npy", "also an input"),
        (NET, "--data inputs.npy --report net.fxq", "named twice"),
        (NET, "--data inputs.npy --eval-data wrong.npy", "fails on batch 0"),
        (NET, "--data inputs.npy --runtime openvino", "Add --onnx"),
        (NET, "", "Pass --data"),
        (NET, "--data inputs.npy --min-sqnr 20 --no-check", "Leave out --no-check"),
        (NET, "--data inputs.npy --model-arg width=2", "unexpected keyword argument 'width'"),
        (f"{MODELS}:picture_nett", "--data inputs.npy", "Nearest: 'picture_net'"),
        (f"{MODELS}:not_a_model", "--data inputs.npy", "returned a str"),
        (f"{MODELS}:broken", "--data inputs.npy", "first line second line"),
        ("no_such_module:build", "--data inputs.npy", "Cannot import no_such_module"),
        ("gone.fxq", "--data inputs.npy", "does not exist"),
    ],
)
def test_a_failure_is_one_line_and_replaces_nothing(model, options, message, capsys):
    Path("net.fxq").write_text("earlier")
    Path("typo.json").write_text('{"module_nam": {}}')
    Path("empty").mkdir()
    np.save("wrong.npy", np.zeros((2, 5)))
    before = sorted(Path().iterdir())
    assert main(["quantize", model, "-o", "net.fxq", "-q", *options.split()]) == 1
    out, errors = capsys.readouterr()
    assert out == ""
    line = errors.splitlines()[-1]
    assert line.startswith("fxquant: error: ")
    assert message in line
    assert "--traceback" not in line
    assert (Path("net.fxq").read_text(), sorted(Path().iterdir())) == ("earlier", before)


def test_no_file_is_replaced_when_a_later_one_cannot_be_written(monkeypatch, capsys):
    def full_disk(text):
        return lambda draft: (_ for _ in ()).throw(OSError(28, "No space left on device"))

    monkeypatch.setattr("fxquant.cli.commands.text_writer", full_disk)
    Path("net.fxq").write_text("earlier")
    assert main(["quantize", NET, "--data", "inputs.npy", "-o", "net.fxq", "--report", "net.html"]) == 1
    assert "net.html: No space" in capsys.readouterr().err
    assert Path("net.fxq").read_text() == "earlier"


@pytest.mark.parametrize(
    ("line", "code", "text"),
    [
        ("", 0, "quantize"),
        ("quantize --help", 0, "examples:"),
        ("inspect --help", 0, "--graph"),
        ("bench --help", 0, "--threads"),
        ("bench net.fxq --thraeds 2", 2, "did you mean --threads?"),
        ("bench net.fxq --batch-size 0", 2, "whole number"),
        ("inspect net.fxq --min-sqnr nan", 2, "decibels"),
        ("inspect net.fxq --model-arg width", 2, "KEY=VALUE"),
        ("bench net.fxq --shape big", 2, "1x3x224x224"),
    ],
)
def test_help_and_usage_errors(line, code, text, capsys):
    with pytest.raises(SystemExit) as stopped:
        main(line.split())
    out, errors = capsys.readouterr()
    assert stopped.value.code == code
    assert text in (errors if code else out)
    assert errors.count("\n") == (code != 0)


def test_python_dash_m(request):
    command = [sys.executable, "-m", "fxquant", "inspect", "README.md"]
    done = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("fxquant: error: ")
    assert "README.md" in done.stderr
