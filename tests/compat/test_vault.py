"""The drop-in's Vault, alone and with the files of flashbax's own."""

import re
from typing import NamedTuple

import chex
import jax
import numpy as np
import pytest

from jaxreplay.compat import flashbax as fbx
from jaxreplay.compat.flashbax.vault import Vault
from tests.helpers import KEY


class Step(NamedTuple):
    obs: dict
    reward: np.ndarray


def steps(start, stop):
    time = np.arange(start, stop, dtype=np.int32)[None]
    return Step({"image": np.stack([time] * 3, -1).astype(np.uint8)}, time.astype(np.float32))


BUFFER = fbx.make_trajectory_buffer(1, 64, 2, 1, 1, max_size=5)


def empty():
    return BUFFER.init(jax.tree.map(lambda x: x[0, 0], steps(0, 1)))


def write_twelve(kind, folder):
    state = empty()
    vault = kind("run", state.experience, str(folder), "first", metadata={"seed": 3})
    for start in range(0, 12, 3):
        state = BUFFER.add(state, steps(start, start + 3))
        assert vault.write(state) == 3
    return vault


def test_a_small_buffer_samples_all_of_a_vault(tmp_path):
    state = write_twelve(Vault, tmp_path).read()
    chex.assert_trees_all_equal(state.experience, steps(0, 12))
    windows = BUFFER.sample(state, KEY, batch_size=256).experience.reward
    assert {*map(tuple, windows.tolist())} == {(t, t + 1) for t in range(11)}


def without_counters(state):
    return dict(state)


@pytest.mark.parametrize("convert", [lambda state: state, without_counters])
@pytest.mark.parametrize("counts", [(5, 5, 0, 5), (2, 5, 3, 5, 1), (0, 4, 4, 2, 0)])
def test_every_step_is_written_once(counts, convert, tmp_path):
    state = empty()
    vault = Vault("run", state.experience, tmp_path)
    for count in counts:
        start = vault.vault_index
        state = BUFFER.add(state, steps(start, start + count)) if count else state
        assert vault.write(convert(state)) == count
    chex.assert_trees_all_equal(vault.read().experience, steps(0, sum(counts)))


@pytest.mark.parametrize("convert", [lambda state: state, without_counters])
@pytest.mark.parametrize("first", [0, 2, 5])
def test_a_late_write_raises_and_its_advice_saves_the_rest(first, convert, tmp_path):
    vault = Vault("run", empty().experience, tmp_path)
    vault.write(state := BUFFER.add(empty(), steps(0, first)) if first else empty())
    for start in (first, first + 3):
        state = BUFFER.add(state, steps(start, start + 3))
    with pytest.raises(ValueError, match="overwritten") as raised:
        vault.write(convert(state))
    assert vault.vault_index == first
    for interval in re.findall(r"source_interval=\((\d), (\d)\)", str(raised.value)):
        vault.write(convert(state), source_interval=tuple(map(int, interval)))
    vault.write(convert(BUFFER.add(state, steps(first + 6, first + 8))))
    assert vault.read().experience.reward.tolist() == [
        [*range(first), *range(first + 1, first + 8)]
    ]


@pytest.mark.parametrize("count", [2, 3, 4])
def test_a_buffer_that_was_made_again_raises(count, tmp_path):
    vault = Vault("run", empty().experience, tmp_path)
    vault.write(BUFFER.add(empty(), steps(0, 3)))
    with pytest.raises(ValueError, match=rf"replaced.*source_interval=\(0, {count}\)"):
        vault.write(BUFFER.add(empty(), steps(3, 3 + count)))


def test_a_resumed_run_goes_on_where_the_vault_ends(tmp_path):
    write_twelve(Vault, tmp_path)
    state = empty()
    for start in range(0, 15, 5):
        state = BUFFER.add(state, steps(start, start + 5))
    vault = Vault("run", state.experience, tmp_path, "first")
    assert vault.write(state) == 3
    chex.assert_trees_all_equal(vault.read().experience, steps(0, 15))


def test_a_run_goes_on_from_a_state_that_was_read_or_constructed(tmp_path):
    write_twelve(Vault, tmp_path)
    vault = Vault("run", empty().experience, tmp_path, "first")
    state = vault.read(timesteps=5)
    assert vault.write(state) == 0
    vault = Vault("run", empty().experience, tmp_path, "first")
    for start in (12, 15, 18, 21):
        state = BUFFER.add(type(state)(**state), steps(start, start + 3))
        assert vault.write(state) == 3
    chex.assert_trees_all_equal(vault.read().experience, steps(0, 24))


def test_a_full_buffer_that_was_changed_or_is_another_raises(tmp_path):
    vault = Vault("run", empty().experience, tmp_path, "first")
    vault.write(state := BUFFER.add(empty(), steps(0, 3)))
    other = BUFFER.add(BUFFER.add(empty(), steps(10, 14)), steps(14, 18))
    with pytest.raises(ValueError, match="overwritten 3 steps"):
        Vault("run", empty().experience, tmp_path, "first").write(other)
    vault.write(state := BUFFER.add(state, steps(3, 7)))
    with pytest.raises(ValueError, match="changed"):
        vault.write(state.replace(experience=steps(20, 25)))


def test_an_empty_write_changes_nothing_and_the_index_can_be_set(tmp_path):
    vault = Vault("run", empty().experience, tmp_path)
    assert vault.write(empty(), dest_start=5) == vault.vault_index == 0
    state = BUFFER.add(empty(), steps(0, 3))
    assert (vault.write(state, source_interval=(2, 2)), vault.write(state)) == (0, 3)
    vault.vault_index = 1
    vault.write(BUFFER.add(state, steps(3, 4)))
    assert vault.read().experience.reward.tolist() == [[0, 3]]


def test_vaults_that_are_made_together_have_their_own_folders(tmp_path):
    vaults = [Vault("run", empty().experience, tmp_path) for _ in range(4)]
    for number, vault in enumerate(vaults):
        vault.write(BUFFER.add(empty(), steps(number, number + 1)))
    assert [x.read().experience.reward.tolist() for x in vaults] == [[[n]] for n in range(4)]
    with pytest.raises(ValueError, match="There is no Vault"):
        Vault("run", rel_dir=tmp_path)


def test_two_writers_of_one_folder_and_a_rewrite_leave_no_gap(tmp_path):
    vaults = [Vault("run", empty().experience, tmp_path, "shared") for _ in range(2)]
    for start, vault in zip((0, 2), vaults, strict=True):
        vault.write(BUFFER.add(empty(), steps(start, start + 2)))
    vault.write(BUFFER.add(empty(), steps(7, 8)), source_interval=(0, 1), dest_start=1)
    assert vault.read().experience.reward.tolist() == [[0, 7, 2, 3]]


def test_a_constructed_state_is_written_whole(tmp_path):
    state = empty().replace(experience=steps(0, 5), current_index=5)
    assert Vault("run", state.experience, tmp_path).write(state) == 5


def test_a_state_of_another_dtype_is_not_written(tmp_path):
    vault = write_twelve(Vault, tmp_path)
    with pytest.raises(ValueError, match="'reward' is int32"):
        vault.write(empty().replace(experience=steps(0, 5)._replace(reward=np.int32([[0] * 5]))))
    chex.assert_trees_all_equal(vault.read().experience, steps(0, 12))


@pytest.mark.extras
@pytest.mark.parametrize("ours_writes", [True, False])
def test_each_library_reads_and_continues_the_others_files(tmp_path, ours_writes):
    theirs = pytest.importorskip("flashbax.vault").Vault
    writer, reader = (Vault, theirs) if ours_writes else (theirs, Vault)
    write_twelve(writer, tmp_path)
    second = reader("run", empty().experience, str(tmp_path), "first")
    second.write(BUFFER.add(empty(), steps(12, 16)))
    vaults = [kind("run", rel_dir=str(tmp_path), vault_uid="first") for kind in (Vault, theirs)]
    for options in [{}, {"timesteps": 5}, {"percentiles": (25, 60)}]:
        chex.assert_trees_all_equal(*({**vault.read(**options)} for vault in vaults))
    chex.assert_trees_all_equal(vaults[0].read().experience, steps(0, 16)._asdict())
    assert vaults[0]._metadata == vaults[1]._metadata
