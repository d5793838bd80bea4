"""The CPU time that `import fxquant` adds to `import torch`, and that of the first use of a name.

python -m benchmarks.import_time
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import fxquant

_MEASURE = """
import time, torch
start = time.process_time()
import fxquant
imported = time.process_time()
fxquant.quantize
print(imported - start, time.process_time() - imported)
"""


def median_seconds(folder: str, rounds: int) -> list[float]:
    """Each round is a new process, which finds the package in `folder`."""
    command, environment = [sys.executable, "-B", "-c", _MEASURE], os.environ | {"PYTHONPATH": folder}
    lines = [subprocess.check_output(command, cwd=folder, env=environment) for _ in range(rounds)]
    return [statistics.median(map(float, column)) for column in zip(*map(bytes.split, lines), strict=True)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        package = Path(folder, "fxquant")
        shutil.copytree(Path(fxquant.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
        for form in ("source", "bytecode, as pip installs it"):
            if form != "source":
                subprocess.check_call([sys.executable, "-m", "compileall", "-q", package])
            imported, used = median_seconds(folder, rounds)
            print(f"From {form}: the import takes {imported:.3f} s, and the first use {used:.3f} s more")
