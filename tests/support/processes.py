"""Runs test code in a process of its own, so that a crash or a hang is a failure and not the end of the run."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

_PRELUDE = """
import os, sys, warnings
import pytest, torch, fxquant
from torch import nn
from tests.support.checks import *
from tests.support.nets import *
torch.manual_seed(0)
"""


def run_python(code, *, timeout=600, **environment):
    """The script's standard output. It must exit with 0."""
    result = subprocess.run(
        [sys.executable, "-c", _PRELUDE + textwrap.dedent(code)],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert result.returncode == 0, f"exit {result.returncode}\n{result.stderr[-4000:]}"
    return result.stdout
