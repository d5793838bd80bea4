"""Feeding data to a prepared model."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from fxquant.api.checks import check_stage
from fxquant.api.eager import is_prepared
from fxquant.capture.batches import Arguments, ToInputs, calls_from, count_of, iterate
from fxquant.capture.structure import cloned
from fxquant.core.errors import CALL_FAILURES, ConfigError, InputError
from fxquant.io.checkpoints import checkpointed
from fxquant.io.files import PathLike


def calibrate(
    prepared: nn.Module,
    batches: Iterable[Any],
    *,
    to_inputs: ToInputs | None = None,
    progress: bool = True,
    checkpoint: PathLike | None = None,
    checkpoint_every: int = 10,
    resume: bool = False,
) -> nn.Module:
    """Run `prepared` on each batch, and return it.

    With `checkpoint`, the statistics are saved there as it goes; with `resume`, it starts from that file,
    provided that `batches` begins with the very batches that the file covers.
    """
    from tqdm.auto import tqdm

    if not is_prepared(prepared):
        check_stage(prepared, "prepared", "calibrate")
    total = count_of(batches)
    items: Iterable[Any] = tqdm(iterate(batches), "Calibrating", total, disable=not progress, unit="batch")
    calls: Iterator[tuple[int, Arguments]] = enumerate(calls_from(prepared, items, to_inputs))
    if checkpoint is not None:
        calls = checkpointed(prepared, calls, checkpoint, checkpoint_every, resume)
    elif resume:
        raise ConfigError("resume=True needs the file to resume from. Pass it as checkpoint=.")
    with torch.no_grad():
        for index, (args, kwargs) in calls:
            try:
                prepared(*cloned(args), **cloned(kwargs))
            except CALL_FAILURES as error:
                raise InputError(
                    f"Calibration failed on batch {index}: {error} Batches must be like the example inputs; "
                    "pass to_inputs= to pick the model's arguments from each."
                ) from error
    return prepared
