"""Files as people have them."""

import os
import tracemalloc
from argparse import Namespace

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from fxquant import FxQuantError
from fxquant.cli.data import draw
from fxquant.cli.folders import files_in
from fxquant.cli.pictures import SUFFIXES, open_picture
from fxquant.cli.sounds import open_sound
from tests.support.nets import net

ORANGE, GREY, WHITE = (255, 128, 0), (128, 128, 128), (255, 255, 255)


def test_pictures_are_found_at_any_depth_and_strays_are_not(tmp_path):
    pictures = ["a.JPG", "sub/b.Png", "sub/deep er/ü.jpeg"]
    for name in [*pictures, "notes.txt", "Thumbs.db", "sub/._b.Png", ".cache/c.jpg", "folder.jpg/labels.csv"]:
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).touch()
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    assert list(files_in(tmp_path, SUFFIXES)) == [tmp_path / name for name in pictures]


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "seen"),
    [
        ("L", 128, "jpg", GREY),
        ("1", 1, "bmp", WHITE),
        ("I;16", 128 * 257, "png", GREY),
        ("I;16", 2048, "png", GREY),
        ("I", 128, "tif", GREY),
        ("I", 128 * 257, "tif", GREY),
        ("F", 128.0, "tif", GREY),
        ("F", 0.5, "tif", GREY),
        ("P", ORANGE, "gif", ORANGE),
        ("RGBA", (*ORANGE, 255), "png", ORANGE),
        ("RGBA", (*ORANGE, 0), "png", WHITE),
        ("LA", (0, 127), "png", GREY),
        ("CMYK", (0, 127, 255, 0), "jpg", ORANGE),
    ],
)
def test_every_kind_of_picture_becomes_what_a_viewer_shows(mode, colour, suffix, seen, tmp_path):
    Image.new(mode, (8, 8), colour).save(tmp_path / f"a.{suffix}")
    assert open_picture(tmp_path / f"a.{suffix}").getpixel((3, 3)) == pytest.approx(seen, abs=2)


@pytest.mark.parametrize(
    "levels",
    [
        np.int32([0, 2**19, 2**20]),
        np.int32([-1000, 0, 1000]),
        np.float32([-1, 0, 1]),
        np.float32([np.nan, 300e3, 600e3]),
    ],
)
def test_pictures_of_no_usual_range_are_stretched(levels, tmp_path):
    Image.fromarray(levels[None]).save(tmp_path / "a.tif")
    with pytest.warns(UserWarning, match="stretched"):
        assert np.asarray(open_picture(tmp_path / "a.tif"))[0, :, 0].tolist() == [0, 128, 255]


@pytest.mark.parametrize(
    ("name", "rate", "channels", "subtype"),
    [("a.wav", 44_100, 2, "PCM_24"), ("a.WAV", 8_000, 1, "PCM_U8"), ("a.flac", 16_000, 1, "PCM_16")],
)
def test_every_kind_of_recording_becomes_mono_at_the_models_rate(name, rate, channels, subtype, tmp_path):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate) / rate) / 2

    pytest.importorskip("soundfile").write(
        tmp_path / name, np.stack([tone(rate)] * channels, 1), rate, subtype
    )
    assert open_sound(tmp_path / name, 16_000)[200:-200] == pytest.approx(tone(16_000)[200:-200], abs=0.02)


def test_exif_rotation_is_applied(tmp_path):
    picture, exif = Image.new("RGB", (32, 16)), Image.Exif()
    picture.paste(WHITE, (0, 0, 16, 16))
    exif[0x0112] = 6  # the stored left edge is the top
    picture.save(tmp_path / "a.jpg", exif=exif)
    upright = open_picture(tmp_path / "a.jpg")
    assert (upright.size, upright.getpixel((8, 4)), upright.getpixel((8, 28))) == ((16, 32), WHITE, (0, 0, 0))


@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>", b"\x89PNG\r\n\x1a\n\0\0"])
def test_a_damaged_picture_is_named(content, tmp_path, capsys):
    (tmp_path / "bad.png").write_bytes(content)
    assert open_picture(tmp_path / "bad.png") is None
    assert "bad.png" in capsys.readouterr().err


def drawn(path):
    return draw(path, 100, net(lambda self, x, mask=None: x), None, Namespace()).batches(2)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.npy", lambda path, x: np.save(path, x.double().numpy())),
        ("a.npy", lambda path, x: np.save(path, np.asfortranarray(x.numpy().astype(">f4")))),
        ("a.npz", lambda path, x: np.savez(path, images=x.numpy(), labels=np.arange(5))),
        ("a.PT", lambda path, x: torch.save(x.half(), path)),
        ("a.pt", lambda path, x: torch.save(list(x.split(3)), path)),
        ("a.safetensors", lambda path, x: safetensors.torch.save_file({"data": x}, path)),
    ],
)
def test_tensor_files_give_every_sample_once_as_float32(name, write, tmp_path):
    x = torch.arange(15.0).view(5, 3)
    write(tmp_path / name, x)
    samples = torch.cat(drawn(tmp_path / name))
    assert samples.dtype == torch.float32
    assert sorted(samples.tolist()) == x.tolist()


def test_named_tensors_stay_in_step(tmp_path):
    torch.save({"x": torch.arange(5.0), "mask": torch.arange(5)}, tmp_path / "a.pt")
    assert [torch.equal(batch["x"].long(), batch["mask"]) for batch in drawn(tmp_path / "a.pt")] == [True] * 3


class Unloadable:
    def __reduce__(self):
        return pytest.fail, ("a data file ran code",)


def test_python_objects_and_damaged_tensor_files_are_refused(tmp_path):
    torch.save([Unloadable()], tmp_path / "a.pt")
    np.save(tmp_path / "b.npy", np.array([Unloadable()]), allow_pickle=True)
    np.savez(tmp_path / "c.npz", x=np.array([Unloadable()]))
    torch.save({"x": torch.zeros(2), "mask": torch.zeros(3)}, tmp_path / "d.pt")
    for name in ("e.pt", "f.npy", "g.safetensors"):
        (tmp_path / name).write_bytes(b"\x93NUMPY")
    for path in tmp_path.iterdir():
        with pytest.raises(FxQuantError, match=path.name):
            drawn(path)


@pytest.mark.parametrize(
    ("name", "write"),
    [("a.npy", np.save), ("a.safetensors", lambda path, x: safetensors.torch.save_file({"x": x}, path))],
)
def test_a_tensor_file_that_goes_on_after_its_end_is_refused_unread(name, write, tmp_path):
    write(tmp_path / name, torch.zeros(4, 3))
    os.truncate(tmp_path / name, 2**28)
    tracemalloc.start()
    try:
        with pytest.raises(FxQuantError, match=name):
            drawn(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
