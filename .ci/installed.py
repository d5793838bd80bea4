"""What `.ci/install` runs in each clean environment."""

import importlib.metadata
import json
import subprocess
import sys
import warnings
from pathlib import Path

import numpy
import torch
from torch import nn

import fxquant


def build() -> nn.Module:
    torch.manual_seed(0)
    stem = (nn.Conv2d(3, 16, 3, padding="same"), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2))
    return nn.Sequential(*stem, nn.ConvTranspose2d(16, 3, 2, 2)).eval()


def command(line: str) -> subprocess.CompletedProcess[str]:
    program = Path(sys.executable).with_name("fxquant")
    return subprocess.run([program, *line.split()], capture_output=True, text=True)


def check_files() -> None:
    package = Path(fxquant.__file__).parent
    assert package.is_relative_to(sys.prefix) and (package / "py.typed").exists()
    distribution = importlib.metadata.distribution("fxquant")
    assert distribution.version == fxquant.__version__
    assert "MIT License" in (distribution.read_text("licenses/LICENSE") or "")


def check_main_job() -> None:
    model, x = build(), torch.randn(8, 3, 16, 16)
    for frontend in ("symbolic", "export"):
        prepared = fxquant.calibrate(fxquant.prepare_fx(model, None, (x,), frontend=frontend), [x])
        int8 = fxquant.convert_fx(prepared, backend="native")
        assert fxquant.summary(int8).int8_share == 1
        assert fxquant.compare(model, int8, [x]).output_sqnr > 30
    try:
        fxquant.export_onnx(int8, (x,), "net.onnx")
    except fxquant.FxQuantError as error:
        assert "pip install onnx onnxscript" in str(error), error
    else:
        raise AssertionError("the environment has more than the required dependencies")


def check_command_line() -> None:
    numpy.save("data.npy", torch.randn(16, 3, 16, 16).numpy())
    quantize = "quantize installed.py:build --data data.npy -o net.fxq"
    for line in (f"{quantize} --report net.html", "inspect net.fxq --graph net.graphml", "bench net.fxq"):
        result = command(f"{line} --json")
        assert result.returncode == 0 and json.loads(result.stdout), result.stderr
    assert command("--version").stdout.split() == ["fxquant", fxquant.__version__]

    Path("photos").mkdir(exist_ok=True)
    Path("photos/cat.jpg").touch()
    needs = {
        f"{quantize} --onnx net.onnx": "onnx onnxscript",
        "quantize installed.py:build --data photos -o net.fxq": "pillow",
        "bench timm:resnet18": "timm",
        "bench torchvision:resnet18": "torchvision",
        "bench hf:owner/name": "transformers",
    }
    for line, packages in needs.items():
        result = command(line)
        assert result.returncode == 1 and f"pip install {packages}" in result.stderr, result.stderr


if __name__ == "__main__":
    warnings.simplefilter("error", fxquant.FxQuantWarning)
    check_files()
    check_main_job()
    check_command_line()
