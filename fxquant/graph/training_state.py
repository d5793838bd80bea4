"""Where a model for training keeps what the converted model will not have."""

from typing import Any

import torch
from torch import nn

TRAINING_ONLY = "training_only"


def drop_training_aliases(model: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Remove the entries that `model` has no place for, and that only repeat others of its own.

    Version 0.1 called torch's transformer layers whole in train mode, and so stored their weights twice.
    """
    folder = f"{prefix}{TRAINING_ONLY}."
    if not (candidates := [key for key in state if str(key).startswith(folder)]):
        return
    own = model.state_dict(prefix=prefix)
    loaded = [state[key] for key in own if isinstance(state.get(key), torch.Tensor)]
    for key in candidates:
        if key not in own and isinstance(state[key], torch.Tensor) and any(map(state[key].equal, loaded)):
            del state[key]
