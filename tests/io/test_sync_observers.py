"""Real processes on gloo. They meet through a file, and talk over the loopback interface."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import fxquant
from tests.support.calibration import assert_same_state, calibrated, small_batches

SHARES = [slice(0, 2), slice(0, 0), slice(2, 6)]  # rank 1 has no data


def work(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=len(SHARES))
    batches = small_batches()[SHARES[rank]]
    everyone, pair, clashing = calibrated(batches), calibrated(batches), calibrated(batches, seed=rank // 2)
    fxquant.sync_observers(everyone)
    fxquant.sync_observers(pair, dist.new_group([1, 2]))
    with pytest.raises(fxquant.FxQuantError, match="other weights"):
        fxquant.sync_observers(clashing)
    with pytest.raises(fxquant.FxQuantError, match=r"Rank 1.*prepare_fx"):
        fxquant.sync_observers(torch.nn.ReLU() if rank == 1 else clashing)
    assert_same_state(clashing, calibrated(batches, seed=rank // 2))
    states = [dict(fxquant.get_observer_state_dict(prepared)) for prepared in (everyone, pair)]
    torch.save(
        [*states, fxquant.convert_fx(everyone, backend="portable")(small_batches()[0])], f"{folder}/{rank}"
    )
    dist.destroy_process_group()


def test_every_rank_ends_with_the_model_of_one_run(tmp_path, pytestconfig):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": str(pytestconfig.rootpath)}
    workers = [
        subprocess.Popen([sys.executable, __file__, str(r), tmp_path], env=environment) for r in range(3)
    ]
    try:
        assert [worker.wait(600) for worker in workers] == [0, 0, 0]
    finally:
        for worker in workers:
            worker.kill()
    batches = small_batches()
    expected = fxquant.convert_fx(calibrated(batches), backend="portable")(batches[0])
    results = [torch.load(tmp_path / str(rank)) for rank in range(3)]
    for rank, (everyone, pair, output) in enumerate(results):
        assert_same_state(everyone, results[0][0])
        assert_same_state(pair, calibrated(batches[SHARES[0 if rank == 0 else 2]]))
        assert torch.equal(output, results[0][2])
        torch.testing.assert_close(output, expected)


if __name__ == "__main__":
    work(int(sys.argv[1]), sys.argv[2])
