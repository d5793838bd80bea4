"""`save` and `load` with file objects."""

import io
import zipfile

import pytest

import fxquant
from fxquant import FxQuantError
from tests.eager.kept import mlp, tokens
from tests.support.checks import converted_on


class Trickle(io.RawIOBase):
    def __init__(self):
        self.data = b""

    def write(self, data):
        self.data += bytes(data[:100])
        return len(data[:100])


@pytest.fixture(scope="module")
def model():
    return converted_on(mlp(64, 8), (tokens(),), backend="portable")


def test_buffers_archives_and_partial_writes(model, tmp_path):
    x, buffer = tokens(), io.BytesIO()
    buffer.write(b"before")
    fxquant.save(model, buffer)
    buffer.seek(6)
    assert fxquant.load(buffer)(x).equal(model(x)) and not buffer.closed
    with zipfile.ZipFile(tmp_path / "models.zip", "w") as archive, archive.open("model.fxq", "w") as file:
        fxquant.save(model, file)
    with zipfile.ZipFile(tmp_path / "models.zip") as archive, archive.open("model.fxq") as file:
        assert fxquant.load(file)(x).equal(model(x))
    fxquant.save(model, slow := Trickle())
    (tmp_path / "model.fxq").write_bytes(slow.data)
    assert fxquant.load(tmp_path / "model.fxq")(x).equal(model(x))


def test_a_model_that_keeps_its_class():
    quantized, x = fxquant.quantize_dynamic(mlp(64, 8)), tokens()
    fxquant.save(quantized, buffer := io.BytesIO())
    assert fxquant.load(io.BytesIO(buffer.getvalue()), into=mlp(64, 8))(x).equal(quantized(x))


def test_bad_file_objects(model, tmp_path):
    fxquant.save(model, buffer := io.BytesIO())
    with pytest.raises(FxQuantError, match=r"seek\(0\)"):
        fxquant.load(buffer)
    with pytest.raises(FxQuantError, match="the BytesIO is damaged: it is truncated"):
        fxquant.load(io.BytesIO(buffer.getvalue()[:-1]))
    with (tmp_path / "text").open("w") as file, pytest.raises(FxQuantError, match=r'text: .* mode "wb"'):
        fxquant.save(model, file)
    buffer.close()
    for file in (io.StringIO("text"), buffer):
        with pytest.raises(FxQuantError, match='mode "rb"'):
            fxquant.load(file)
