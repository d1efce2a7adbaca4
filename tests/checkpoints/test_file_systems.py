"""Tests of unusual paths, and of the faults that the file systems of clusters have."""

import errno
import os
import shutil
import stat
import threading
import time
from pathlib import Path

import filelock
import pytest
from packaging.version import Version

import jaxreplay as jrp
from jaxreplay.checkpoints import locking
from tests.backend import LAST_FILE
from tests.checkpoints.test_safety import first_item, linux_only
from tests.helpers import counting_ring

pytestmark = linux_only


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(locking, "PATIENCE", 0.1)


def break_flock(monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", flock)


def test_a_path_with_a_backslash_works(tmp_path):
    jrp.save(tmp_path / "a\\b", counting_ring(1000, first=2))
    assert first_item(tmp_path / "a\\b") == 2
    assert [path.name for path in tmp_path.iterdir()] == ["a\\b"]


def test_a_file_url_is_a_folder(tmp_path):
    jrp.save((tmp_path / "my run").as_uri(), counting_ring(1000, first=2))
    assert first_item(tmp_path / "my run") == first_item((tmp_path / "my run").as_uri()) == 2


def test_a_url_that_cannot_work_raises(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path, message in [
        (Path("gs://bucket/run"), "as a string"),
        ("file://run", "absolute path"),
        ("tape://run", "must start with"),
    ]:
        with pytest.raises(ValueError, match=message):
            jrp.save(path, counting_ring(1000))
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_raises_and_still_loads(code, tmp_path, monkeypatch):
    jrp.save(tmp_path, counting_ring(1000, first=1))
    break_flock(monkeypatch, code)
    with pytest.raises(OSError, match=r"jaxreplay.lock.*does not support file locks"):
        jrp.save(tmp_path, counting_ring(1000, first=2))
    assert first_item(tmp_path) == 1


@pytest.mark.skipif(Version(filelock.__version__) < Version("4.7"), reason="has no lock files")
@pytest.mark.filterwarnings("ignore:flock not supported")
def test_a_lock_file_that_another_machine_left_is_named(tmp_path, monkeypatch, caplog):
    """Where `flock` gives ENOSYS, new versions of filelock switch to a `SoftFileLock`."""
    break_flock(monkeypatch, errno.ENOSYS)
    (lock := tmp_path / "jaxreplay.lock").write_text("1234\nanother-machine\n")
    saver = threading.Thread(target=jrp.save, args=(tmp_path, counting_ring(1000, first=2)))
    saver.start()
    while saver.is_alive() and not caplog.text:
        time.sleep(0.01)
    lock.unlink()
    saver.join()
    assert str(lock) in caplog.text
    assert "delete that file" in caplog.text
    assert first_item(tmp_path) == 2


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_a_file_system_without_flock_saves_or_raises(tmp_path, monkeypatch):
    break_flock(monkeypatch, errno.ENOSYS)
    try:
        jrp.save(tmp_path, counting_ring(1000, first=2))
    except OSError as error:
        assert "does not support file locks" in str(error)
    else:
        assert first_item(tmp_path) == 2


def test_a_folder_that_cannot_be_flushed_is_no_obstacle(tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    jrp.save(tmp_path, counting_ring(1000, first=2))
    assert first_item(tmp_path) == 2


def test_a_save_whose_data_vanished_raises_and_keeps_the_old_checkpoint(tmp_path, backend):
    jrp.save(tmp_path, counting_ring(1000, first=1))
    old = {*tmp_path.glob("*/items-*")}
    backend.before("write", LAST_FILE, lambda: min({*tmp_path.glob("*/items-*")} - old).unlink())
    with pytest.raises(OSError, match="missing or incomplete"):
        jrp.save(tmp_path, counting_ring(1000, first=2))
    assert first_item(tmp_path) == 1


def test_a_checkpoint_of_an_older_format_can_be_saved_over(tmp_path):
    saved = shutil.copytree(
        Path(__file__).parents[1] / "migrations" / "format-1" / "ring", tmp_path / "saved"
    )
    jrp.save(saved, jrp.load(saved))
    assert jrp.pop(jrp.load(saved), 3)[1].data["x"].tolist() == [2, 3, 4]
    assert len([*saved.glob("jaxreplay-data-*")]) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"learning_rate": 0.1}', "contains 'jaxreplay.json' and is not a jaxreplay checkpoint"),
        ("notes", "contains 'jaxreplay.json' and is not a jaxreplay checkpoint"),
        ('{"version": 99}', "newer format version 99"),
    ],
)
def test_a_manifest_that_this_release_did_not_write_is_left_alone(text, message, tmp_path):
    (tmp_path / "jaxreplay.json").write_text(text)
    if "newer" in message:
        (tmp_path / f"jaxreplay-data-{'0' * 16}").mkdir()
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(FileExistsError, match=message):
        jrp.save(tmp_path, counting_ring(1000))
    assert sorted(tmp_path.rglob("*")) == before
    assert (tmp_path / "jaxreplay.json").read_text() == text


def test_a_folder_with_only_the_systems_files_counts_as_empty(tmp_path):
    (tmp_path / "lost+found").mkdir()
    (tmp_path / ".DS_Store").touch()
    jrp.host.Replay(jrp.Transition(0, 0, 0.0, False, False, 0), 8, directory=tmp_path).close()
    jrp.save(tmp_path, counting_ring(1000, first=2))
    assert first_item(tmp_path) == 2
    assert (tmp_path / "lost+found").exists() and (tmp_path / ".DS_Store").exists()


@pytest.mark.skipif(os.name != "posix", reason="flushes folders")
def test_the_first_save_flushes_the_names_of_its_new_folders(tmp_path, monkeypatch):
    flushed = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.add(os.fstat(descriptor).st_ino))
    jrp.save(tmp_path / "run" / "buffer", counting_ring(1000))
    assert {x.stat().st_ino for x in (tmp_path, *tmp_path.rglob("*")) if x.is_dir()} <= flushed
