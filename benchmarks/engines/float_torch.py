"""Eager float32 torch, with channels-last weights."""

import torch

from benchmarks.engines import Runner
from benchmarks.models import Workload


def load(workload: Workload, batch: int, threads: int) -> Runner:
    model = workload.model()
    volumes = any(parameter.dim() == 5 for parameter in model.parameters())
    return model.to(memory_format=torch.channels_last_3d if volumes else torch.channels_last)
