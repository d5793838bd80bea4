"""Files as people have them."""

from argparse import Namespace

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from fxquant import FxQuantError
from fxquant.cli.data import draw
from fxquant.cli.pictures import open_picture, picture_files
from fxquant.cli.texts import read_texts
from tests.support.nets import net

ORANGE, GREY, WHITE = (255, 128, 0), (128, 128, 128), (255, 255, 255)
TEXTS = ["A fine film, café and all", 'They said "no"', "short"]


def test_pictures_are_found_at_any_depth_and_strays_are_not(tmp_path):
    pictures = ["a.JPG", "sub/b.Png", "sub/deep er/ü.jpeg"]
    for name in [*pictures, "notes.txt", "Thumbs.db", "sub/._b.Png", ".cache/c.jpg", "folder.jpg/labels.csv"]:
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).touch()
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    assert list(picture_files(tmp_path)) == [tmp_path / name for name in pictures]


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "seen"),
    [
        ("L", 128, "jpg", GREY),
        ("1", 1, "bmp", WHITE),
        ("I;16", 128 * 257, "png", GREY),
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n \n\n"])
def test_lines_in_any_encoding(encoding, newline, tmp_path):
    (tmp_path / "a.txt").write_bytes(newline.join(["", *TEXTS]).encode(encoding))
    assert read_texts(tmp_path / "a.txt") == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("a.csv", 'id,Text\n1,"A fine film, café and all"\n2,"They said ""no"""\n3,short\n', None),
        ("a.csv", 'Reviews\n\nid;text\n1;A fine film, café and all\n;\n2;"They said ""no"""\n3;short', None),
        ("a.csv", 'text\nA fine film, café and all\n"They said ""no"""\nshort', None),
        ("a.tsv", 'text;n\nA fine film, café and all;1\nThey said "no";0\nshort;1\n', None),
        ("a.TSV", 'A fine film, café and all\t1\nThey said "no"\t0\nshort\t1\n', None),
        ("a.tsv", 'text\ttitle\nx\tA fine film, café and all\ny\tThey said "no"\nz\tshort\n', "title"),
        ("a.tsv", 'x\tA fine film, café and all\ny\tThey said "no"\nz\tshort\n', "2"),
        (
            "a.jsonl",
            '{"q": "A fine film, café and all"}\n\n{"q": "They said \\"no\\""}\n{"q": "short"}',
            None,
        ),
        ("a.json", '["A fine film, café and all",\n "They said \\"no\\"", "short"]', None),
    ],
)
def test_a_tables_text_column(name, content, column, tmp_path):
    (tmp_path / name).write_text(content, "utf-8")
    assert read_texts(tmp_path / name, column) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "column", "message"),
    [
        ("a.csv", b"id,text\n1,a\n", "txet", "Nearest: 'text'"),
        ("a.jsonl", b'{"a": "b"}\n{"a": \n', None, "line 2"),
        ("a.csv", b"id,label\n1,0\n2,1\n3,0\n", None, "numbers, not text"),
        ("a.zip", b"PK\3\4\0\0\xff", None, "not a text file"),
    ],
)
def test_unreadable_text_is_refused(name, content, column, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(FxQuantError, match=message):
        read_texts(tmp_path / name, column)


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
