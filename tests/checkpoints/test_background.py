"""Tests of `save(..., wait=False)`, and of the metadata that is saved with a buffer."""

import shutil
import signal
import threading
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from tests.backend import FIRST_FILE
from tests.checkpoints.test_safety import first_item, python
from tests.compat.test_open_state import one_to_five
from tests.helpers import KEY, counting_ring
from tests.signals import handled
from tests.versions import enable_x64


@pytest.fixture
def disk(backend):
    """Holds up every save until the test sets the returned event. `writes` counts the saves."""
    ready = threading.Event()
    ready.writes = 0

    def hold_up():
        assert ready.wait(60)
        ready.writes += 1

    backend.before("write", FIRST_FILE, hold_up)
    yield ready
    ready.set()


def test_the_buffer_and_the_metadata_may_change_as_soon_as_save_returns(tmp_path, disk):
    ring, metadata = counting_ring(1000, first=3), {"steps": [1]}
    saving = jrp.save(tmp_path, ring, wait=False, metadata=metadata)
    jrp.extend(ring, np.zeros(1000, int), donate=True)
    metadata["steps"].append(2)
    assert not saving.done()
    disk.set()
    assert saving.result() is None
    assert (first_item(tmp_path), jrp.load_metadata(tmp_path)) == (3, {"steps": [1]})


def test_saves_land_in_order_and_do_not_pile_up(tmp_path, disk):
    saves = [jrp.save(tmp_path, counting_ring(1000, first=n), wait=False) for n in range(6)]
    disk.set()
    saves[1].result()
    assert (first_item(tmp_path), disk.writes) == (5, 2)
    assert [save.result() for save in saves] == [None] * 6


def test_a_blocking_save_lands_after_the_background_saves(tmp_path, disk):
    saves = [jrp.save(tmp_path, counting_ring(1000, first=n), wait=False) for n in range(2)]
    threading.Timer(0.2, disk.set).start()
    jrp.save(tmp_path, counting_ring(1000, first=9))
    assert all(save.done() for save in saves)
    assert first_item(tmp_path) == 9


def test_a_failure_is_in_the_future_and_in_the_log(tmp_path, caplog):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="not a jaxreplay checkpoint"):
        jrp.save(tmp_path, counting_ring(1000), wait=False).result()
    assert f"background save to {tmp_path} failed" in caplog.text
    (tmp_path / "notes.txt").unlink()
    jrp.save(tmp_path, counting_ring(1000, first=1), wait=False).result()
    assert first_item(tmp_path) == 1


@pytest.mark.slow
def test_every_kind_of_object_saves_in_the_background(tmp_path):
    def check(value):
        jrp.save(tmp_path, value, wait=False).result()
        chex.assert_trees_all_equal(jrp.load(tmp_path), value, strict=True)

    check(jrp.Normalizer.init(0.0).update([1, 3]))
    check(one_to_five())
    with enable_x64():
        check(jrp.add(jrp.init_ring(np.int64(0), 3), 2**40))
    jrp.save(tmp_path, jrp.add(jrp.init_ring(KEY, 1), KEY), wait=False).result()
    assert jrp.peek(jrp.load(tmp_path)).data[0] == KEY


@pytest.mark.slow
def test_python_waits_for_the_saves_before_it_exits(tmp_path, capfd):
    code = """
import time
from tests.backend import FIRST_FILE, Backend
Backend().before("write", FIRST_FILE, lambda: time.sleep(1))
for n in (1, 2):
    jrp.save(sys.argv[1], ring(n), wait=False)
jrp.save(sys.argv[2], ring(3), wait=False)
"""
    (tmp_path / "file").touch()
    python(code, tmp_path / "saved", tmp_path / "file").communicate()
    assert first_item(tmp_path / "saved") == 2
    assert "FileExistsError" in capfd.readouterr().err


def test_metadata_is_read_without_the_data(tmp_path):
    metadata = {"step": jnp.int32(7), "best": -np.inf, "é": {"seeds": (1, None, np.True_)}}
    jrp.save(tmp_path, counting_ring(1000), metadata=metadata)
    shutil.rmtree(*tmp_path.glob("jaxreplay-data-*"))
    expected = {"step": 7, "best": -np.inf, "é": {"seeds": [1, None, True]}}
    assert jrp.load_metadata(tmp_path) == expected
    jrp.save(tmp_path, counting_ring(1000))
    assert jrp.load_metadata(tmp_path) == {}
    assert jrp.load_metadata(Path(__file__).parents[1] / "migrations" / "format-1" / "ring") == {}


@pytest.mark.parametrize("wait", [True, False])
def test_metadata_that_is_not_json_raises_before_anything_is_written(wait, tmp_path):
    for metadata, message in [
        ([1], "must be a dict"),
        ({"a": {1: 2}}, r"keys of metadata\['a'\] must be strings"),
        ({"a": [np.zeros(2)]}, r"metadata\['a'\]\[0\] must be a JSON value"),
        ({"key": KEY}, r"metadata\['key'\] is a PRNG key.*key_data"),
    ]:
        with pytest.raises(TypeError, match=message):
            jrp.save(tmp_path, counting_ring(1000), wait=wait, metadata=metadata)
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("dtype", [jnp.uint8, jnp.bfloat16])
def test_a_large_buffer_is_copied_before_save_returns(tmp_path, disk, dtype):
    items = np.ones((64, 2**17), dtype)
    ring = jrp.extend(jrp.init_ring(items[0], 64), items)
    saving = jrp.save(tmp_path, ring, wait=False)
    jrp.extend(ring, 0 * items, donate=True)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(ring) if leaf.size >= items.size)
    disk.set()
    saving.result()
    assert (np.asarray(jrp.peek(jrp.load(tmp_path)).data) == 1).all()


def test_a_signal_handler_can_save_to_the_path_that_is_being_saved(tmp_path, backend):
    def save_last_step():
        jrp.save(tmp_path, counting_ring(2), metadata={"step": 2})

    backend.before("write", FIRST_FILE, lambda: signal.raise_signal(signal.SIGTERM), once=True)
    with handled(signal.SIGTERM, save_last_step):
        jrp.save(tmp_path, counting_ring(2), metadata={"step": 1})
    assert jrp.load_metadata(tmp_path) == {"step": 2}


@pytest.mark.slow
def test_a_background_save_in_an_atexit_handler_is_complete(tmp_path):
    code = """
import atexit, time
from tests.backend import FIRST_FILE, Backend
Backend().before("write", FIRST_FILE, lambda: time.sleep(1))
atexit.register(jrp.save, sys.argv[1], ring(4), wait=False)
"""
    python(code, tmp_path).communicate()
    assert first_item(tmp_path) == 4


@pytest.mark.parametrize("calls_back", [0, 1])
def test_a_callback_can_make_a_blocking_save_while_other_saves_wait(calls_back, tmp_path, disk):
    saves = [jrp.save(tmp_path, counting_ring(1000, first=n), wait=False) for n in range(3)]
    last, saved = counting_ring(1000, first=9), threading.Event()
    saves[calls_back].add_done_callback(lambda _: (jrp.save(tmp_path, last), saved.set()))
    disk.set()
    assert saved.wait(60)
    assert first_item(tmp_path) == 9
    assert [save.result(0) for save in saves] == [None] * 3


def test_wait_must_be_true_or_false(tmp_path):
    with pytest.raises(TypeError, match="wait must be a Python True or False"):
        jrp.save(tmp_path, counting_ring(1000), wait=None)
    assert not [*tmp_path.iterdir()]
