import json
import os
import random
import resource
import signal
import subprocess
import sys
import tracemalloc

import pytest
import safetensors.torch
import torch

from fxquant.io import container
from fxquant.io.files import FileError

KIND = "observer_state"
TENSORS = {
    "matrix": torch.arange(12.0).view(3, 4).T,
    "scalar": torch.tensor(7),
    "empty": torch.zeros(0, 3),
    "flags": torch.tensor([True, False]),
    "half": torch.ones(3, dtype=torch.bfloat16),
}
DOCUMENT = {"name": 'größe "x"\n', "numbers": [1, 2.5]}


@pytest.fixture
def path(tmp_path):
    container.write(tmp_path / "file", KIND, 1, TENSORS | {"alias": TENSORS["matrix"]}, DOCUMENT)
    return tmp_path / "file"


def assert_whole(path):
    contents = container.read(path, KIND, 1)
    torch.testing.assert_close(contents.tensors, TENSORS | {"alias": TENSORS["matrix"]}, rtol=0, atol=0)
    assert (contents.version, contents.document) == (1, DOCUMENT)


def with_header(text):
    return len(text).to_bytes(8, "little") + text.encode()


def with_edited_header(data, edit):
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    edit(header)
    return with_header(json.dumps(header)) + data[end:]


def test_round_trip_and_safetensors_reads_it(path):
    assert_whole(path)
    assert torch.equal(safetensors.torch.load_file(path)["matrix"], TENSORS["matrix"])
    assert os.listdir(path.parent) == ["file"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:20], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data + b"\0", "damaged.*1 bytes more"),
        (lambda data: with_edited_header(data, lambda h: h["matrix"].update(data_offsets=7)), "where each"),
        (lambda data: data[:-1] + b"\7", "checksum"),
        (lambda data: b"a line of text\n", "not an fxquant file"),
        (lambda data: b"PK\3\4" + data, "torch.load"),
        (lambda data: safetensors.torch.save({"w": torch.ones(1)}), "did not write"),
        (lambda data: container.encode("model", 1, {}, {}), "fxquant.load"),
        (lambda data: container.encode(KIND, 2, {}, {}), "version 2.*newer.*Upgrade"),
        (lambda data: with_header("[" * 100_000), "nested"),
        (
            lambda data: with_edited_header(data, lambda h: h["matrix"].update(shape=[2**40, 2**40])),
            "damaged",
        ),
        (lambda data: with_edited_header(data, lambda h: h["matrix"].update(shape=[3, 4])), "checksum"),
        (lambda data: with_edited_header(data, lambda h: h["empty"].update(shape=[0, 2**63])), "damaged"),
        (lambda data: with_edited_header(data, lambda h: h["__metadata__"].update(version="x")), "version"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(spoil, message, path):
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(FileError, match=message) as raised:
        container.read(path, KIND, 1)
    assert str(path) in str(raised.value)


def test_random_damage_is_refused_or_harmless(path):
    data, generator = path.read_bytes(), random.Random(0)
    for _ in range(1000):
        spoiled, at = bytearray(data), generator.randrange(len(data))
        spoiled[at : at + generator.choice([0, 1, 1, 1, 5])] = bytes([generator.choice(b'019"{[-\0\xffe')])
        path.write_bytes(spoiled)
        try:
            assert_whole(path)
        except FileError:
            continue


def test_a_file_longer_than_its_header_says_is_refused_unread(path):
    os.truncate(path, 2**28)
    tracemalloc.start()
    try:
        with pytest.raises(FileError, match="bytes more than"):
            container.read(path, KIND, 1)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_paths_that_are_not_files(tmp_path):
    for bad in (tmp_path, tmp_path / "no" / "file", None):
        with pytest.raises(FileError):
            container.read(bad, KIND, 1)
        with pytest.raises(FileError):
            container.write(bad, KIND, 1, {}, {})
    assert os.listdir(tmp_path) == []


def test_a_link_and_the_permissions_are_kept(path):
    path.chmod(0o640)
    (link := path.with_name("link")).symlink_to(path)
    container.write(link, KIND, 1, {}, {"new": True})
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    assert container.read(path, KIND, 1).document == {"new": True}


def test_running_out_of_room_leaves_the_earlier_file(path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(FileError, match="has room"):
            container.write(path, KIND, 1, {"large": torch.zeros(2**20)}, {})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_whole(path)
    assert os.listdir(path.parent) == ["file"]


def test_a_kill_while_writing_leaves_the_earlier_file(path):
    program = (
        "import os, signal, sys; from fxquant.io import container\n"
        "os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL)\n"
        "container.write(sys.argv[1], 'model', 1, {}, {})"
    )
    assert subprocess.run([sys.executable, "-c", program, path]).returncode == -signal.SIGKILL
    assert_whole(path)
