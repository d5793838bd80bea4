"""Writing over a file keeps who may use it, and leaves alone what must not be replaced."""

import contextlib
import os
import stat
import struct
import tempfile
from pathlib import Path

import pytest

import fxquant
from fxquant import FxQuantError, FxQuantWarning
from fxquant.cli.outputs import check_outputs, write_all
from fxquant.io.files import check_writable, replacing
from tests.support.calibration import calibrated, small_batches, small_model

OWNER, GROUP, USER = 4001, 4002, 4003
BATCHES = small_batches(1)
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")


@pytest.fixture
def path():
    """Not under `tmp_path`, which other users cannot enter."""
    mask = os.umask(0o022)
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        Path(folder, "file.html").write_text("earlier")
        yield Path(folder, "file.html")
    os.umask(mask)


@pytest.fixture(scope="module")
def quantized():
    return fxquant.convert_fx(calibrated(BATCHES), backend="portable")


def write(path):
    with replacing(path) as draft:
        draft.write_text("new")


def access(path):
    return path.stat().st_uid, path.stat().st_gid, stat.S_IMODE(path.stat().st_mode)


def export(model, path):
    pytest.importorskip("onnxscript")
    fxquant.export_onnx(model, (BATCHES[0],), path)


def command(model, path):
    check_outputs([path], [])
    write_all({path: lambda draft: fxquant.save(model, draft)})


WRITERS = {
    "save": lambda model, path: fxquant.save(model, path),
    "observers": lambda model, path: fxquant.save_observer_state(calibrated(BATCHES), path),
    "checkpoint": lambda model, path: fxquant.calibrate(
        calibrated(), BATCHES, checkpoint=path, progress=False
    ),
    "mapping": lambda model, path: fxquant.save_qconfig_mapping(fxquant.QConfigMapping(), path),
    "onnx": export,
    "dump": lambda model, path: fxquant.dump_graph(model, path),
    "report": lambda model, path: fxquant.report(small_model(), model, BATCHES, path),
    "command": command,
}


@pytest.mark.parametrize("writer", WRITERS)
def test_every_writer_keeps_a_file_private_and_respects_a_read_only_one(writer, quantized, path, monkeypatch):
    if os.geteuid() == 0:
        os.chown(path, OWNER, GROUP)
    path.chmod(0o444)
    with pytest.raises(FxQuantError, match=r"file\.html: it is read-only"):
        WRITERS[writer](quantized, path)
    assert path.read_text() == "earlier"

    path.chmod(0o600)
    before, modes, open_path = access(path), set(), Path.open

    def watched(self, *args, **kwargs):
        modes.update(access(each)[2] for each in path.parent.glob(".*"))
        return open_path(self, *args, **kwargs)

    monkeypatch.setattr(Path, "open", watched)
    WRITERS[writer](quantized, path)
    assert (modes, access(path), os.listdir(path.parent)) == ({0o600}, before, [path.name])
    assert path.read_bytes() != b"earlier"


def test_a_new_file_follows_the_umask(path):
    write(path.with_name("new"))
    assert access(path.with_name("new"))[2] == 0o644


def test_links(path):
    path.with_name("hard").hardlink_to(path)
    path.with_name("soft").symlink_to(path)
    with pytest.warns(FxQuantWarning, match="hard links"):
        write(path.with_name("soft"))
    assert [path.with_name(name).read_text() for name in (path.name, "hard")] == ["new", "earlier"]
    path.chmod(0o400)
    with pytest.raises(FxQuantError, match="read-only"):
        write(path.with_name("soft"))


def test_a_pipe_or_a_loop_of_links_stays(path):
    os.mkfifo(pipe := path.with_name("pipe"))
    (loop := path.with_name("loop")).symlink_to(loop)
    for special in (pipe, loop):
        with pytest.raises(FxQuantError, match=f"Cannot write .*{special.name}"):
            write(special)
    assert pipe.is_fifo() and loop.is_symlink()


def test_an_access_list_is_kept_and_none_is_inherited(path):
    # Linux's form: version 2, then tag, permissions and id for the owner, a user, the group, the mask and others.
    entries = [(1, 6, -1), (2, 4, USER), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    listed = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path.parent, "system.posix_acl_default", listed)
    except (AttributeError, OSError):
        pytest.skip("this file system has no access lists")
    write(path)
    assert "system.posix_acl_access" not in os.listxattr(path)
    os.setxattr(path, "system.posix_acl_access", listed)
    write(path)
    assert os.getxattr(path, "system.posix_acl_access") == listed


@contextlib.contextmanager
def as_user(*groups):
    own, group = os.getgroups(), os.getgid()
    os.setgroups(groups)
    os.setresgid(USER, USER, group)
    os.setresuid(USER, USER, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)
        os.setresgid(group, group, group)
        os.setgroups(own)


@needs_root
def test_a_member_of_the_group_keeps_the_group(path):
    os.chown(path, OWNER, GROUP)
    path.chmod(0o660)
    with pytest.warns(FxQuantWarning, match="new owner,"), as_user(GROUP):
        write(path)
    assert access(path) == (USER, GROUP, 0o660)


@needs_root
def test_a_group_that_cannot_be_kept_passes_no_rights_to_another(path):
    os.chown(path, USER, GROUP)
    path.chmod(0o640)
    with pytest.warns(FxQuantWarning, match="new group"), as_user():
        write(path)
    assert access(path) == (USER, USER, 0o600)


@needs_root
@pytest.mark.parametrize(
    ("folder", "file", "cause"),
    [(0o777, 0o644, "read-only"), (0o1777, 0o666, "owner"), (0o755, 0o666, "denied")],
)
def test_what_another_user_may_not_replace_is_known_beforehand(folder, file, cause, path):
    path.parent.chmod(folder)
    path.chmod(file)
    with pytest.raises(FxQuantError, match=cause), as_user():
        check_writable(path)


def test_a_report_that_cannot_be_written_fails_before_it_measures(quantized, path):
    batches = iter(BATCHES)
    with pytest.raises(FxQuantError, match="Cannot write"):
        fxquant.report(small_model(), quantized, batches, path.parent / "missing" / "report.html")
    assert next(batches, None) is not None
