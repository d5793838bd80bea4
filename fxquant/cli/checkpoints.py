"""Reads `--weights`, and loads them into a model."""

from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fxquant.cli.tensors import read_file
from fxquant.io.files import FileError

_NESTINGS = ("state_dict", "model_state_dict", "model")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: Mapping[str, Any]
    training_options: Mapping[str, Any]
    """The command line of the run that wrote it, which timm's and torchvision's scripts store."""

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        with torch.serialization.safe_globals([Namespace]):  # a bag of attributes, which runs nothing
            content = read_file(path)
        if not isinstance(content, Mapping):
            raise FileError(f"{path} holds a {type(content).__name__}. Save the model's state_dict() there.")
        state = next((content[key] for key in _NESTINGS if isinstance(content.get(key), Mapping)), content)
        options = content.get("args")
        state = {str(key): value for key, value in state.items()}
        return cls(path, state, vars(options) if isinstance(options, Namespace) else {})

    def state_for(self, module: nn.Module) -> dict[str, Any]:
        """Without a wrapper's prefix on every key, as DataParallel, torch.compile and Lightning leave."""
        wanted, state = module.state_dict().keys(), dict(self.state)
        while not wanted & state.keys():
            first = {key.partition(".")[0] for key in state}
            if len(first) != 1 or not all("." in key for key in state):
                return dict(self.state)
            state = {key.partition(".")[2]: value for key, value in state.items()}
        return state

    def misfits(self, module: nn.Module) -> dict[str, tuple[torch.Size, torch.Size]]:
        """The model's shape and the checkpoint's, wherever they differ, in the model's order."""
        state = self.state_for(module)
        return {
            key: (own.shape, stored.shape)
            for key, own in module.state_dict().items()
            if isinstance(stored := state.get(key), torch.Tensor)
            and not nn.parameter.is_lazy(own)
            and stored.shape != own.shape
        }

    def classes_for(self, module: nn.Module, built_with: int) -> int:
        """How many classes the checkpoint has. A head has some outputs for each, such as four for a box."""
        for own, stored in reversed(self.misfits(module).values()):
            if own and stored and own[1:] == stored[1:] and built_with and own[0] % built_with == 0:
                return stored[0] // (own[0] // built_with)
        return built_with

    def load_into(self, module: nn.Module) -> None:
        state, wanted = self.state_for(module), module.state_dict()
        remedy = "Name the model that these weights belong to, and pass how it was built as --model-arg."
        if misfits := self.misfits(module):
            key, (own, stored) = next(iter(misfits.items()))
            raise FileError(
                f"{self.path} does not fit the model: {key!r} is {list(stored)} there and {list(own)} in the "
                f"model ({len(misfits)} in all differ in shape). {remedy}"
            )
        try:
            missing, unexpected = module.load_state_dict(state, strict=False)
        except RuntimeError as error:
            raise FileError(f"{self.path} does not fit the model: {str(error)[:400]}") from error
        # A tied weight is often saved under one of its names only.
        loaded = {
            wanted[key].data_ptr() for key in wanted if key in state and isinstance(wanted[key], torch.Tensor)
        }
        missing = [key for key in missing if wanted[key].data_ptr() not in loaded]
        if missing or unexpected:
            problem = f"it lacks {missing[0]!r}" if missing else f"the model has no {unexpected[0]!r}"
            raise FileError(
                f"{self.path} does not fit the model: {problem} ({len(missing)} missing, {len(unexpected)} left "
                f"over). {remedy}"
            )
