"""Tests `from_vault` on Vaults that were written by the real flashbax."""

import shutil
import sys
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from jaxreplay.compat import flashbax as fbx
from jaxreplay.datasets import vault_reader
from jaxreplay.datasets.vault_reader import _read
from tests.backend import limit_chunks
from tests.helpers import KEY

flashbax = pytest.importorskip("flashbax")
Vault = pytest.importorskip("flashbax.vault").Vault

ROWS, TIME = 3, 10
COLUMNS = {"flags/ended": "ends", "flags/limit": "truncated"}


class Flags(NamedTuple):
    ended: jax.Array
    limit: jax.Array


def history():
    """Returns steps in which every row terminates at step 3 and reaches a time limit at step 6.

    Each row starts with the observation that the previous row ends with.
    """
    row, t = np.indices((ROWS, TIME), np.int32)
    obs = {"x": (TIME - 1) * row + t, "pixels": np.stack([t, row], -1).astype(np.uint8) * 0}
    flags = Flags((t == 3) | (t == 6), t == 6)
    return {"obs": obs, "action": t, "reward": t.astype(jnp.bfloat16), "flags": flags, "none": None}


def write(folder, steps, library=flashbax, part=2):
    """Writes the steps to a Vault through a small buffer that wraps around several times."""
    rows, time = jax.tree.leaves(steps)[0].shape[:2]
    buffer = library.make_trajectory_buffer(rows, 1, 1, 1, 1, max_length_time_axis=part + 1)
    state = buffer.init(jax.tree.map(lambda x: jnp.asarray(x[0, 0]), steps))
    vault = Vault("run", state.experience, rel_dir=str(folder), vault_uid="1")
    for t in range(0, time, part):
        state = buffer.add(
            state, jax.tree.map(lambda x, t=t: jnp.asarray(x[:, t : t + part]), steps)
        )
        vault.write(state)
    return folder / "run" / "1"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("my vaults é"), history())


def read(path, **options):
    return jrp.datasets.from_vault(path, progress=False, **options)


def batch_major(ring):
    return jax.tree.map(lambda x: np.swapaxes(x, 0, 1), jrp.peek(ring).data)


def test_from_vault_works_without_flashbax_installed(folder, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("flashbax")]:
        monkeypatch.setitem(sys.modules, name, None)
    limit_chunks(monkeypatch, rows=3 * ROWS)
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    chex.assert_trees_all_equal(batch_major(read(folder, like=history())), history(), strict=True)
    as_dicts = batch_major(read(folder.parent))
    chex.assert_trees_all_equal(as_dicts["flags"], history()["flags"]._asdict())
    assert before == {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_the_newest_windows_can_be_drawn_natively_and_by_the_drop_in(folder):
    ring = read(folder, capacity=3 * ROWS, keep_newest=True, starts=jrp.Starts(3))
    assert (
        jrp.sequences(ring, jrp.draw(ring, KEY, 2), 3).data["action"].T.tolist() == [[7, 8, 9]] * 2
    )
    buffer = fbx.make_trajectory_buffer(ROWS, 2, TIME, 1, 1, max_length_time_axis=99)
    state = fbx.trajectory_buffer.TrajectoryBufferState(read(folder))
    assert buffer.sample(state, KEY).experience["action"].tolist() == [[*range(TIME)]] * 2


def test_a_flashbax_vault_written_from_drop_in_states_loads(tmp_path):
    ring = read(write(tmp_path, history(), fbx), like=history())
    chex.assert_trees_all_equal(batch_major(ring), history())


@pytest.mark.parametrize("steps", [np.arange(8).reshape(2, 4), [np.ones((1, 4, 0))]], ids=str)
def test_steps_without_named_fields_load_only_as_a_ring(tmp_path, steps):
    path = write(tmp_path, steps)
    chex.assert_trees_all_equal(batch_major(read(path)), steps)
    with pytest.raises(ValueError, match="no named fields"):
        read(path, columns={})


@pytest.mark.parametrize("group_bytes", [0, 300, 2**20])
def test_a_buffer_ends_an_episode_at_each_flag_and_at_each_rows_end(
    folder, group_bytes, monkeypatch
):
    limit_chunks(monkeypatch, size=group_bytes)
    found = []
    buffer = read(
        folder, columns=COLUMNS, extras=["obs/x"], report=found.append, incomplete_steps="drop"
    )
    steps = jrp.peek(buffer).data
    # The Vault lacks the next observations of steps 6 and 9, so those steps are dropped.
    kept, led_to = np.array([0, 1, 2, 3, 4, 5, 7, 8]), np.array([1, 2, 3, 3, 5, 6, 8, 9])
    for name, in_a_row in [("obs", kept), ("next_obs", led_to)]:
        expected = history()["obs"]["x"][:, in_a_row].ravel()
        np.testing.assert_array_equal(getattr(steps, name)["x"], expected)
    assert steps.terminated.tolist() == [*(kept == 3)] * ROWS
    assert steps.truncated.tolist() == [*np.isin(kept, [5, 8])] * ROWS
    np.testing.assert_array_equal(steps.extras["obs/x"], steps.obs["x"])
    assert (found[0].transitions, found[0].dropped_rows) == (8 * ROWS, 2 * ROWS)


@pytest.mark.parametrize("options", [{}, {"columns": {}}], ids=["ring", "buffer"])
def test_a_large_vault_is_read_in_chunks(tmp_path, options, monkeypatch):
    limit_chunks(monkeypatch, size=2**18)
    t = np.arange(512, dtype=np.int32)[None]
    steps = {"obs": np.ones((1, 512, 2**14), np.uint8), "action": t, "terminated": t == 511}
    path, longest, whole = write(tmp_path, steps, part=512), [], _read
    monkeypatch.setattr(vault_reader, "_read", lambda x: longest.append(x.size) or whole(x))
    assert jrp.size(read(path, **options)) == 512
    assert max(longest) < 2**19


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"capacity": 29}, ValueError, "30 steps.*keep_newest"),
        ({"like": {"obs": 0}}, ValueError, "like has the fields"),
        ({"extras": ["obs"]}, ValueError, "extras is for a buffer"),
        ({"frame_stack": jrp.FrameStack(2)}, ValueError, "frame_stack is for a buffer"),
        ({"num_envs": 2}, TypeError, "3 rows"),
        ({"columns": {}}, ValueError, "row 0.*where episodes end"),
        ({"columns": COLUMNS, "like": history()}, ValueError, "like is for a ring"),
    ],
)
def test_invalid_options_raise_helpful_errors(folder, options, error, message):
    with pytest.raises(error, match=message):
        read(folder, **options)


def test_a_missing_ambiguous_damaged_or_empty_vault_raises(folder, tmp_path):
    with pytest.raises(FileNotFoundError):
        read(tmp_path / "missing")
    for uid in "ab":
        (tmp_path / uid).mkdir()
        shutil.copy(folder / "metadata.json", tmp_path / uid)
    with pytest.raises(ValueError, match=r"Choose one of \['a', 'b'\]"):
        read(tmp_path)
    with pytest.raises(ValueError, match="damaged"):
        read(tmp_path / "a")
    (tmp_path / "a" / "metadata.json").write_text("{}")
    with pytest.raises(ValueError, match="not a Vault's"):
        read(tmp_path / "a")
    Vault("empty", {"x": jnp.zeros((1, 2))}, rel_dir=str(tmp_path))
    with pytest.raises(ValueError, match="Nothing was written"):
        read(tmp_path / "empty")


def test_an_og_marl_vault_with_a_flag_for_each_agent_loads(tmp_path):
    terminals = np.float32([[[0, 0], [1, 0], [1, 1]]])
    steps = {"observations": np.arange(6, dtype="f").reshape(1, 3, 2), "terminals": terminals}
    steps |= {"actions": 0 * terminals, "rewards": 0 * terminals + 1, "truncations": 0 * terminals}
    buffer = read(write(tmp_path, steps, part=3), columns={})
    batch = jrp.transitions(buffer, jrp.peek(buffer).index, gamma=1)
    assert batch.discount.tolist() == [[1, 1], [0, 1], [0, 0]]
    assert jrp.peek(buffer).data.terminated.tolist() == [False, False, True]
