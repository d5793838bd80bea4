"""Fuzzes `load` under a memory and time cap: `python -m tests.io.fuzzing --cases 20000 --seed 1`.

Most cases edit the document or the tensors and then write a right checksum, so that they reach the deeper checks.
A case may only load or raise an FxQuantError. One that loads is summarised and run, and must not crash.
"""

import argparse
import collections
import contextlib
import copy
import faulthandler
import json
import random
import resource
import tempfile
import time
import warnings
from pathlib import Path

import safetensors.torch
import torch

import fxquant
from fxquant.io import container
from tests.io.samples import FIXTURES

EXTRA_MEMORY = 2 * 2**30
SECONDS_TO_LOAD = 2.0
SECONDS_TO_HANG = 120

NUMBERS = [0, 1, -1, 2, 3, 7, 64, 255, 256, -129, 2**31 - 1, 2**31, -(2**31), 2**63 - 1, 2**63, 10**30]
FLOATS = [0.0, -1.0, 1e-45, 1e39, 0.5, float("nan"), float("inf")]
TEXTS = [
    "",
    "self",
    "torch",
    "forward",
    "__class__",
    "a.b",
    "0",
    "x = 1; y",
    "é\n\0'\"",
    "*x",
    "lambda",
    "meta",
]
SHAPES = [None, True, [], {}, [[]], {"node": "x"}, {"constant": "..."}, {"list": [1]}, {"tensor": "offset"}]


def places(data):
    """Every (container, key) in a JSON document."""
    keys = data.keys() if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ()
    for key in keys:
        yield data, key
        if key not in ("facts", "notes") or len(str(data[key])) % 4 == 0:  # these are many, and matter least
            yield from places(data[key])


def edit_document(rng, document):
    spots = list(places(document))
    parent, key = rng.choice(spots)
    value, roll = parent[key], rng.random()
    if roll < 0.1:
        del parent[key]
    elif roll < 0.18 and isinstance(parent, list):
        parent.insert(rng.randrange(len(parent)), copy.deepcopy(value))
    elif roll < 0.18:
        parent[rng.choice(TEXTS)] = parent.pop(key)
    elif roll < 0.5:
        alike = [p[k] for p, k in spots if type(p[k]) is type(value) and (k == key or roll < 0.3)]
        parent[key] = copy.deepcopy(rng.choice(alike))
    elif roll < 0.85 and type(value) in (int, float, str):
        parent[key] = rng.choice({int: NUMBERS, float: FLOATS, str: TEXTS}[type(value)])
    else:
        parent[key] = copy.deepcopy(rng.choice(NUMBERS + FLOATS + TEXTS + SHAPES))


def edit_tensors(rng, tensors):
    name = rng.choice(sorted(tensors))
    edits = [
        lambda t: t.flatten()[1:],
        lambda t: t[None],
        lambda t: t.flatten()[:0],
        lambda t: t.to(rng.choice([torch.float16, torch.int8, torch.uint8, torch.bool, torch.float64])),
        lambda t: torch.full(t.shape, rng.choice(FLOATS), dtype=torch.float64).to(t.dtype),
        lambda _: tensors[rng.choice(sorted(tensors))],
    ]
    tensors[name] = rng.choice(edits)(tensors[name])


def edit_bytes(rng, data):
    place = rng.choice([rng.randrange(16), rng.randrange(len(data))])
    return rng.choice([data[:place], data[:place] + rng.randbytes(3) + data[place + rng.randrange(5) :]])


def mutant(rng, original):
    if rng.random() < 0.1:
        return edit_bytes(rng, container.encode("model", 1, original.tensors, original.document))
    tensors, document = dict(original.tensors), json.loads(json.dumps(original.document))
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        edit_tensors(rng, tensors) if rng.random() < 0.15 else edit_document(rng, document)
    return container.encode("model", 1, tensors, document)


def attempt(path, backend, inputs):
    start = time.process_time()
    try:
        model = fxquant.load(path, backend=backend)
    except fxquant.FxQuantError:
        model = None
    assert time.process_time() - start < SECONDS_TO_LOAD, "loading took too long"
    if model is None:
        return "refused"
    with contextlib.suppress(Exception):
        fxquant.summary(model)
        model(*inputs)
        return "ran"
    return "raised when called"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    runs = safetensors.torch.load_file(FIXTURES / "runs_v1.safetensors")
    inputs, files = (runs["x"], runs["tokens"]), sorted(FIXTURES.glob("*model_v1.fxq"))
    for file in files:
        fxquant.load(file)(*inputs)  # imports and first compilations belong to no case
    originals = [container.read(file, "model", 1) for file in files]
    cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + EXTRA_MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    faulthandler.enable()

    outcomes = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "case.fxq"
        for case in range(options.cases):
            print(f"\rcase {case}", end="", flush=True)
            faulthandler.dump_traceback_later(SECONDS_TO_HANG, exit=True)
            rng = random.Random(f"{options.seed}:{case}")
            path.write_bytes(mutant(rng, rng.choice(originals)))
            outcomes[attempt(path, rng.choice(["auto", "portable"]), inputs)] += 1
    print(f"\n{json.dumps(outcomes)}")


if __name__ == "__main__":
    main()
