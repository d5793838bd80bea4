"""Recurrent layers and a DLRM-like model, on both routes and in the peers' dynamic quantization.

python -m benchmarks.sequences [lstm gru dlrm dlrm4] [--rounds 9]
"""

import argparse
import functools
import io
import itertools
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.ao import quantization as ao

import fxquant
from benchmarks import machine, timing
from benchmarks.engines.onnx_file import feeds
from benchmarks.samples import Inputs

Engines = dict[str, Callable[..., torch.Tensor]]
TABLES, ROWS, WIDTH, BAG, BATCH = 8, 100_000, 64, 20, 128


class Sequence(nn.Module):
    def __init__(self, layer: nn.RNNBase) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layer(x)[0]


def _mlp(*widths: int) -> nn.Sequential:
    return nn.Sequential(
        *(part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU()))
    )


class Recommender(nn.Module):
    """As in DLRM: dense features through an MLP, a bag for each sparse one, their dot products, and another MLP."""

    pairs: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(ROWS, WIDTH, mode="sum") for _ in range(TABLES))
        for table in self.bags.parameters():
            nn.init.normal_(table, std=0.05)
        first, second = torch.tril_indices(TABLES + 1, TABLES + 1, -1)
        self.register_buffer("pairs", first * (TABLES + 1) + second)
        self.bottom = _mlp(13, 512, 256, WIDTH)
        self.top = _mlp(WIDTH + len(first), 512, 256).append(nn.Linear(256, 1))

    def forward(self, dense: torch.Tensor, indices: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        x = self.bottom(dense)
        features = torch.stack([x, *(bag(indices[i], offsets) for i, bag in enumerate(self.bags))], 1)
        products = (features @ features.transpose(1, 2)).flatten(1).index_select(1, self.pairs)
        return self.top(torch.cat([x, products], 1))


def _other_runtimes(model: nn.Module, inputs: Inputs) -> Engines:
    """ONNX Runtime has integer kernels for LSTMs only, so it also runs in float, as OpenVINO does."""
    import onnxruntime
    import openvino
    from onnxruntime import quantization

    options, threads = onnxruntime.SessionOptions(), torch.get_num_threads()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    with tempfile.TemporaryDirectory() as folder:
        plain, int8 = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        torch.onnx.export(model, inputs, str(plain), dynamo=False, input_names=list(feeds(inputs)))
        quantization.quantize_dynamic(plain, int8, per_channel=True, reduce_range=machine.peers_saturate())
        sessions = [onnxruntime.InferenceSession(path, options) for path in (plain, int8)]
        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
        request = openvino.Core().compile_model(plain, "CPU", settings).create_infer_request()
    return {
        "ONNX Runtime, float": lambda *x: torch.from_numpy(sessions[0].run(None, feeds(x))[0]),
        "ONNX Runtime": lambda *x: torch.from_numpy(sessions[1].run(None, feeds(x))[0]),
        "OpenVINO, float": lambda *x: torch.from_numpy(request.infer(feeds(x))[0]),
    }


def recurrent(layer: Callable[[], nn.RNNBase], steps: int, batch: int) -> tuple[Engines, list[Inputs]]:
    model = Sequence(layer()).eval()
    inputs = (torch.randn(steps, batch, model.layer.input_size),)
    return {
        "float": model,
        "torch.ao": ao.quantize_dynamic(model),
        **_other_runtimes(model, inputs),
        "fxquant.quantize": fxquant.quantize(model, [inputs], to_inputs=tuple, progress=False),
        "fxquant.quantize_dynamic": fxquant.quantize_dynamic(model),
    }, [inputs]


def _clicks() -> Inputs:
    """Bags have `BAG` indices on average, so each batch has another number of them."""
    lengths = torch.randint(1, 2 * BAG, (BATCH,))
    return (
        torch.randn(BATCH, 13),
        torch.randint(ROWS, (TABLES, int(lengths.sum()))),
        lengths.cumsum(0) - lengths,
    )


def recommender(table_config: str, symmetric: bool) -> tuple[Engines, list[Inputs]]:
    """The calls take turns with many batches, so that the rows are not all in the cache."""
    model, batches = Recommender().eval(), [_clicks() for _ in range(512)]
    theirs, ours = (
        {nn.Linear: library.default_dynamic_qconfig, nn.EmbeddingBag: getattr(library, table_config)}
        for library in (ao, fxquant)
    )

    def as_graph(for_tables: Any) -> nn.Module:
        mapping = fxquant.get_default_qconfig_mapping().set_object_type(nn.EmbeddingBag, for_tables)
        return fxquant.quantize(model, batches[:8], mapping, to_inputs=tuple, progress=False)

    engines: Engines = {
        "float": model,
        "torch.ao": ao.quantize_dynamic(model, theirs),
        "fxquant.quantize": as_graph(ours[nn.EmbeddingBag]),
        "fxquant.quantize_dynamic": fxquant.quantize_dynamic(model, ours),
    }
    if symmetric:
        engines["fxquant, symmetric tables"] = as_graph(fxquant.get_default_qconfig(mode="weight_only"))
    return engines, batches[8:]


WORKLOADS = {
    "lstm": functools.partial(recurrent, lambda: nn.LSTM(256, 512, 2), 100, 1),
    "gru": functools.partial(recurrent, lambda: nn.GRU(128, 256, 2, bidirectional=True), 50, 8),
    "dlrm": functools.partial(recommender, "float_qparams_weight_only_qconfig", symmetric=True),
    "dlrm4": functools.partial(recommender, "float_qparams_weight_only_qconfig_4bit", symmetric=False),
}


def _saved_megabytes(engine: Any) -> str:
    if not isinstance(engine, nn.Module):
        return ""
    torch.save(engine.state_dict(), file := io.BytesIO())
    return f"{file.tell() / 2**20:8.2f} MiB"


def report(name: str, rounds: int) -> None:
    torch.manual_seed(0)
    engines, batches = WORKLOADS[name]()
    answers = {key: engine(*batches[0]).clone() for key, engine in engines.items()}
    supply = itertools.cycle(batches)
    calls = {key: functools.partial(lambda run: run(*next(supply)), each) for key, each in engines.items()}
    times = timing.interleaved(calls, rounds)
    best = min(seconds for key, seconds in times.items() if not key.startswith("fxquant"))
    for key, seconds in times.items():
        decibels = 20 * (answers["float"].norm() / (answers["float"] - answers[key]).norm()).log10()
        speed = f"{1000 * seconds:7.2f} ms {best / seconds:5.2f}x the fastest peer"
        print(f"{name:6}{key:27}{speed} {decibels:6.1f} dB{_saved_megabytes(engines[key])}", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # the peers' deprecations
    print(machine.describe(), f"{torch.get_num_threads()} threads")
    for name in options.workloads:
        report(name, options.rounds)


if __name__ == "__main__":
    main()
