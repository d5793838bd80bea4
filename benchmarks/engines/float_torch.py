"""Eager float32 torch, with channels-last weights."""

import torch

from benchmarks.engines import Runner
from benchmarks.models import Workload


def load(workload: Workload, batch: int, threads: int) -> Runner:
    return workload.model().to(memory_format=torch.channels_last)
