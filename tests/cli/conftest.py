import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fxquant.cli import main

NET = f"{Path(__file__).with_name('own_models.py')}:picture_net"


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("fxquant.debug.profile.BUDGET", 0)
    random = np.random.default_rng(0)
    np.save("inputs.npy", random.normal(size=(12, 3, 10, 10)))
    Path("photos/cats").mkdir(parents=True)
    for index in range(3):
        Image.fromarray(random.integers(256, size=(40, 50, 3), dtype=np.uint8)).save(
            f"photos/cats/{index}.JPG"
        )


@pytest.fixture
def run(workplace, capsys):
    """Runs a command line that must end with `code`, and returns its JSON."""

    def run(line, model=NET, code=0):
        command, *rest = [model if word == "MODEL" else word for word in line.split()]
        ended, (out, run.errors) = main([command, *rest, "--json", "--traceback"]), capsys.readouterr()
        assert ended == code
        return json.loads(out, parse_constant=pytest.fail)

    return run
