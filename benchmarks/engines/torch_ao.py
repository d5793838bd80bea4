"""torch.ao with its x86 defaults, traced to take Python out of the call.

It cannot trace the transformers symbolically, so they get its dynamic quantization.
"""

from pathlib import Path

import torch
from torch.ao import quantization
from torch.ao.quantization import quantize_fx

from benchmarks.engines import Runner
from benchmarks.models import Workload


def convert(workload: Workload) -> torch.nn.Module:
    if workload.recipe.transformer:
        return quantization.quantize_dynamic(workload.model(), {torch.nn.Linear})
    mapping = quantization.get_default_qconfig_mapping("x86")
    model = workload.model()
    for name, module in model.named_modules():
        if getattr(module, "return_indices", False):  # Its observers fail on the pair that such a pool gives.
            mapping.set_module_name(name, None)
    prepared = quantize_fx.prepare_fx(model, mapping, workload.inputs(1))
    for inputs in workload.calibration():
        prepared(*inputs)
    return quantize_fx.convert_fx(prepared)


def load(workload: Workload, batch: int, threads: int) -> Runner:
    def write(path: Path) -> None:
        torch.jit.trace(convert(workload), workload.inputs(1), check_trace=False).save(str(path))

    if any(isinstance(module, torch.nn.MaxUnpool2d) for module in workload.model().modules()):
        return convert(workload)  # torch.jit cannot trace an unpool
    return torch.jit.load(workload.cached("torch-ao.pt", write))
