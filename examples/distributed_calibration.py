"""Calibrate on several workers, so that each ends with the same int8 model.

    torchrun --standalone --nproc-per-node 2 examples/distributed_calibration.py

The model and the data are random stand-ins. Each worker checkpoints its own share, so running this again
after a failure goes on from where each one stopped.
"""

import argparse
import hashlib
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import fxquant


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for checkpoints (default: out)")
    out = parser.parse_args().out
    out.mkdir(parents=True, exist_ok=True)
    dist.init_process_group("gloo")
    rank, workers = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)  # every worker needs the same weights
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 3)).eval()
    batches = torch.randn(160, 3, 32, 32).split(8)

    prepared = fxquant.prepare_fx(model, None, (batches[0],))
    checkpoint = out / f"observers-{rank}-of-{workers}.safetensors"
    fxquant.calibrate(
        prepared, batches[rank::workers], checkpoint=checkpoint, resume=True, progress=rank == 0
    )
    fxquant.sync_observers(prepared)
    quantized = fxquant.convert_fx(prepared)

    digest = hashlib.sha256(quantized(batches[0]).numpy().tobytes()).hexdigest()
    print(f"worker {rank}: output digest {digest[:16]}\n", end="")  # one write, so that lines don't mingle
    if rank == 0:
        fxquant.save_observer_state(prepared, out / "observers.safetensors")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
