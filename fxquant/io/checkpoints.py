"""Saving a calibration's progress, and resuming from it on the same data."""

import itertools
import os
from collections.abc import Iterator

from torch import nn

from fxquant.capture.batches import Arguments
from fxquant.core.errors import ConfigError, StateError, warn
from fxquant.io import container
from fxquant.io.data_digest import DataDigest
from fxquant.io.files import PathLike, as_path, check_writable
from fxquant.io.observer_state import KIND, VERSION, batches_in, get_observer_state_dict, load_state

NumberedCalls = Iterator[tuple[int, Arguments]]


def checkpointed(
    prepared: nn.Module, calls: NumberedCalls, path: PathLike, every: int, resume: bool
) -> NumberedCalls:
    """Yield the calls for the caller to run, and save the statistics after each `every` and at the end.

    With `resume`, an existing file is loaded, and the calls that it covers are skipped.
    """
    if not isinstance(every, int) or every < 1:
        raise ConfigError(f"checkpoint_every is a number of batches, so it cannot be {every!r}.")
    seen = DataDigest()
    if resume and os.path.exists(as_path(path)):
        calls = _resumed(prepared, calls, path, seen)
    else:
        check_writable(path)
    start = saved = seen.count
    for index, call in calls:
        seen.add(call)
        yield index, call
        if seen.count % every == 0:
            saved = _save(prepared, path, seen)
        elif seen.count == start + 1:
            get_observer_state_dict(prepared)  # statistics that cannot be saved show as soon as there are any
    if seen.count > saved:
        _save(prepared, path, seen)


def _resumed(prepared: nn.Module, calls: NumberedCalls, path: PathLike, seen: DataDigest) -> NumberedCalls:
    """The calls that are left to run. The statistics are loaded last, so that a refusal changes nothing."""
    contents = container.read(path, KIND, VERSION)
    done, stored = batches_in(contents, path), contents.document.get("data")
    if done is None:
        raise StateError(
            f"{path} was not written by calibrate, so it does not say which batches it covers. "
            "Use load_observer_state, then calibrate on the remaining batches."
        )
    if not isinstance(stored, dict | None):
        raise container.damaged(path, "its record of the data is not a JSON object")
    # Skipping reads the data, which can take long, so a file of another model is refused before that.
    load_state(prepared, contents.tensors, True, str(path), check_only=True)
    for _, (_, call) in zip(range(done), calls, strict=False):
        seen.add(call)
    if seen.count < done:
        raise _other_data(path, done, f"there are only {seen.count}")
    if stored is None:
        message = f"{path} has no record of its data, so the first {done} batches are skipped unchecked."
        warn(f"{message} If the data has changed, delete it.")
    elif difference := seen.difference_from(stored):
        raise _other_data(path, done, f"the first {done} given here {difference}")
    if upcoming := list(itertools.islice(calls, 1)):  # a finished checkpoint is only read
        check_writable(path)
    load_state(prepared, contents.tensors, True, str(path))
    return itertools.chain(upcoming, calls)


def _other_data(path: PathLike, done: int, cause: str) -> StateError:
    return StateError(
        f"{path} covers {done} batches, but {cause}, so nothing was loaded. Pass the same batches from their "
        "start, with any shuffling seeded; or start afresh with resume=False. To add other data to these "
        "statistics, use load_observer_state and then calibrate."
    )


def _save(prepared: nn.Module, path: PathLike, seen: DataDigest) -> int:
    document = {"batches": seen.count, "data": seen.to_json()}
    container.write(path, KIND, VERSION, get_observer_state_dict(prepared), document)
    return seen.count
