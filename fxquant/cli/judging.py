"""What the check compares, and whether the result is good enough."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from fxquant.cli.console import say
from fxquant.cli.source import FloatModel
from fxquant.debug.compare import Comparison

POOR_SQNR = 10.0
"""In dB. The error is then a third of the signal."""
_REMEDY = "Keep the worst layers in float with --config, or try --recipe accurate or more --data."


@contextlib.contextmanager
def judged(source: FloatModel, quantized: nn.Module) -> Iterator[None]:
    """Meanwhile, both models return the output of the module that they are judged at."""
    with contextlib.ExitStack() as hooks:
        if source.judged_at is not None:
            say(f"the number of boxes varies, so the error is that of {source.judged_at}, over all anchors")
            latest: list[Any] = []
            for model in (source.module, quantized):
                part = model.get_submodule(source.judged_at)
                hooks.enter_context(part.register_forward_hook(lambda _, __, output: latest.append(output)))
                hooks.enter_context(model.register_forward_hook(lambda *_: latest.pop()))
        yield


def shortfall(comparison: Comparison, least: float | None) -> str | None:
    """Why the result fails `--min-sqnr`. Without that option, a poor result gets a warning."""
    worst = min(comparison.outputs, key=lambda output: output.sqnr, default=None)
    if worst is None:
        return None if least is None else "The model has no float output, so --min-sqnr cannot be checked."
    found = (
        f"{'The output' if len(comparison.outputs) == 1 else worst.name} has an SQNR of {worst.sqnr:.1f} dB"
    )
    if least is None and worst.sqnr < POOR_SQNR:
        say(f"warning: {found}, which is poor. {_REMEDY} --min-sqnr makes this an error.")
    return (
        f"{found}, below --min-sqnr {least:g}. {_REMEDY}"
        if least is not None and worst.sqnr < least
        else None
    )
