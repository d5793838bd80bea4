"""Where a converted model's time goes, kernel by kernel: `python -m benchmarks.layers resnet50`."""

import argparse
from collections import defaultdict

import torch
from tabulate import tabulate

from benchmarks import engines, timing
from benchmarks.models import RECIPES, Workload
from benchmarks.speed import add_workload_options
from fxquant import steps
from fxquant.nn.region import Region
from fxquant.program import shapes


def step_times(
    model: torch.nn.Module, inputs: tuple[torch.Tensor, ...], rounds: int
) -> dict[str, list[float]]:
    """The count, least seconds and multiply-adds of each kind and shape of step."""
    calls = []
    regions = [module for module in model.modules() if isinstance(module, Region)]
    hooks = [region.register_forward_pre_hook(lambda *call: calls.append(call)) for region in regions]
    model(*inputs)
    for hook in hooks:
        hook.remove()
    timings = [[region.executable.timed(given)[1] for region, given in calls] for _ in range(rounds)]
    totals: dict[str, list[float]] = defaultdict(lambda: [0, 0.0, 0])
    for index, (region, given) in enumerate(calls):
        known = shapes.infer(region.program, region.constants, [x.shape for x in given])
        kernels = region.executable.kernels()
        for name, step in {step.name: step for step in region.program.steps}.items():
            detail = f"{step.mode} {step.weight.shape}" if isinstance(step, steps.Layer) else ""
            total = totals[f"{type(step).__name__} {detail} -> {known[step.output]}, {kernels[name]}"]
            total[0] += 1
            total[1] += min(seconds[index][name] for seconds in timings)
            total[2] += region.notes[name].macs * len(inputs[0]) if name in region.notes else 0
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=list(RECIPES))
    parser.add_argument("--batch", type=int)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--top", type=int, default=25)
    add_workload_options(parser)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    for name in options.models:
        workload = Workload(name, options.cache, options.data)
        batch = options.batch or workload.recipe.batch
        model = engines.load("fxquant", workload, batch, options.threads)
        inputs = workload.inputs(batch)
        totals = sorted(step_times(model, inputs, options.rounds).items(), key=lambda item: -item[1][1])
        whole = min(timing.seconds(lambda: model(*inputs)) for _ in range(options.rounds))  # noqa: B023
        regions = sum(isinstance(module, Region) for module in model.modules())
        in_steps = sum(total[1] for _, total in totals)
        print(
            f"\n{name}: {1e3 * whole:.2f} ms a call, {1e3 * in_steps:.2f} ms in the steps of {regions} regions"
        )
        rows = [
            (key, count, 1e3 * time, macs / time / 1e9 if macs else None)
            for key, (count, time, macs) in totals
        ]
        print(
            tabulate(rows[: options.top], ["step", "count", "ms", "GMAC/s"], floatfmt=("", "", ".3f", ".0f"))
        )


if __name__ == "__main__":
    main()
