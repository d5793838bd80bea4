"""torchao's PT2E x86 quantizer, compiled ahead of time by Inductor with frozen weights."""

from pathlib import Path

import torch
import torch._inductor

from benchmarks.engines import Runner
from benchmarks.machine import peers_saturate
from benchmarks.models import Workload


def _compile(workload: Workload, batch: int, path: Path) -> None:
    from torchao.quantization.pt2e import quantize_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    example = workload.inputs(batch)
    config = x86.get_default_x86_inductor_quantization_config(
        is_dynamic=workload.recipe.transformer, reduce_range=peers_saturate()
    )
    exported = torch.export.export(workload.model(), example).module()
    prepared = quantize_pt2e.prepare_pt2e(exported, x86.X86InductorQuantizer().set_global(config))
    joined = [torch.cat(parts * batch) for parts in zip(*workload.calibration(), strict=True)]
    for start in range(0, len(workload.calibration()), batch):
        prepared(*(x[start : start + batch] for x in joined))
    program = torch.export.export(quantize_pt2e.convert_pt2e(prepared), example)
    with torch._inductor.config.patch({"freezing": True, "cpp.dynamic_threads": True}):
        torch._inductor.aoti_compile_and_package(program, package_path=str(path))


def load(workload: Workload, batch: int, threads: int) -> Runner:
    path = workload.cached(f"pt2e-{batch}.pt2", lambda path: _compile(workload, batch, path))
    return torch._inductor.aoti_load_package(str(path))
