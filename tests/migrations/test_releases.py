"""Tests that checkpoints from each earlier release load, with the layout of every platform.

A loaded buffer must behave exactly like a buffer that the current code builds from the same data.
"""

import functools
import shutil
from pathlib import Path

import chex
import flax.serialization
import jax
import numpy as np
import pytest

import jaxreplay as jrp
from tests import own_checkpoints
from tests.helpers import KEY
from tests.layouts import laid_out_for
from tests.migrations import released
from tests.own_checkpoints import READS_ARCHIVES, without_a_target
from tests.versions import require_dtype

ARCHIVES = sorted(Path(__file__).parent.glob("release-*.zip"))
# Maps a saved object's name to the function that makes more data to add to the object.
MORE_DATA = {
    "plain": released.steps,
    "ring": released.ring_items,
    "rich": released.rich_steps,
    "episodes": released.discounted_steps,
    "windows": released.ring_items,
    "differentiable": released.discounted_steps,
    "best_items": released.pool_items,
    "reservoir": released.pool_items,
}


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda archive: archive.stem)
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param.stem, numbered=True)
    shutil.unpack_archive(request.param, folder)
    return folder


@jax.jit
def observe_before_and_after_extend(store, later):
    def seen(store):
        return jrp.peek(store), jrp.sample(store, KEY, 64), jrp.stats(store)

    write = released.insert if isinstance(store, jrp.Pool) else jrp.extend
    return seen(store), seen(write(store, later))


def assert_same_behaviour(name, opened, rebuilt):
    chex.assert_trees_all_equal_shapes_and_dtypes(opened, rebuilt)
    if name != "normalizer":
        later = MORE_DATA[name](50, 60)
        opened, rebuilt = (
            observe_before_and_after_extend(opened, later),
            observe_before_and_after_extend(rebuilt, later),
        )
    chex.assert_trees_all_equal(opened, rebuilt)


@pytest.mark.parametrize("layout", [pytest.param("cpu", marks=pytest.mark.gate), "gpu", "tpu"])
@pytest.mark.parametrize("name", released.VALUES)
@pytest.mark.slow
def test_a_released_checkpoint_loads_through_load_upgrade_flax_and_orbax(folder, name, layout):
    assert_every_loader_works(folder, name, layout)


@pytest.mark.slow
@pytest.mark.parametrize("folder", ARCHIVES[1:], ids=lambda archive: archive.stem, indirect=True)
@pytest.mark.parametrize("name", released.SINCE_0_2)
@pytest.mark.gate
def test_the_features_added_in_release_0_2_load(folder, name):
    assert_every_loader_works(folder, name, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("folder", ARCHIVES[2:], ids=lambda archive: archive.stem, indirect=True)
@pytest.mark.parametrize("layout", [pytest.param("cpu", marks=pytest.mark.gate), "tpu"])
@pytest.mark.parametrize("name", released.SINCE_0_3)
def test_the_features_added_in_release_0_3_load(folder, name, layout):
    assert_every_loader_works(folder, name, layout)


@pytest.mark.slow
@pytest.mark.parametrize("folder", ARCHIVES[1:], ids=lambda archive: archive.stem, indirect=True)
@pytest.mark.gate
def test_released_states_of_the_drop_in_load(folder):
    rebuilt = {name: released.drop_in(name) for name in released.DROP_INS}
    from_flax = flax.serialization.from_bytes(
        {"drop_in": rebuilt}, (folder / "flax.msgpack").read_bytes()
    )
    assert_same_drop_ins(from_flax["drop_in"], rebuilt)
    if READS_ARCHIVES:
        raw = without_a_target(folder / "orbax")
        like = raw | {"drop_in": rebuilt}
        restore = functools.partial(own_checkpoints.restore, folder / "orbax", like)
        if "0.2.0" in folder.name:  # that release kept the drop-in's steps in a ring
            with pytest.raises(ValueError, match="jaxreplay_upgrade"):
                restore()
        else:
            assert_same_drop_ins(restore()["drop_in"], rebuilt)
        likes = jax.eval_shape(lambda: rebuilt)
        upgraded = {name: jrp.upgrade(raw["drop_in"][name], like=likes[name]) for name in rebuilt}
        assert_same_drop_ins(upgraded, rebuilt)


@pytest.mark.slow
@pytest.mark.parametrize("folder", ARCHIVES[3:], ids=lambda archive: archive.stem, indirect=True)
@pytest.mark.gate
def test_a_replay_and_the_drop_ins_states_load_from_what_they_saved(folder):
    replay = jrp.host.Replay.load(folder / "save" / "on_the_host")
    chex.assert_trees_all_equal(replay.sample(64), released.on_the_host().sample(64))
    assert_same_drop_ins(
        {name: jrp.load(folder / "save" / name) for name in released.DROP_INS},
        {name: released.drop_in(name) for name in released.DROP_INS},
    )


def assert_same_drop_ins(opened, rebuilt):
    """Asserts that the drop-in's states are equal, except for steps that a queue has consumed.

    The archived queue was saved as a ring, and a ring does not keep the steps that were popped.
    """

    def contents(state):
        return {**state, "experience": jrp.peek(state.ring).data}, jrp.stats(state.ring)

    for name in rebuilt:
        chex.assert_trees_all_equal(contents(opened[name]), contents(rebuilt[name]))
        chex.assert_trees_all_equal_dtypes(opened[name], rebuilt[name])


def assert_every_loader_works(folder, name, layout):
    if MORE_DATA.get(name) is released.ring_items:
        require_dtype("int4")
    kind, data = name.removesuffix("_from_a_gpu"), (folder / "flax.msgpack").read_bytes()
    with laid_out_for(layout):
        rebuilt, loaded = (
            released.ALL_VALUES[kind](),
            jrp.load(folder / "save" / name),
        )
    like = jax.eval_shape(lambda: rebuilt)
    from_flax = flax.serialization.msgpack_restore(data)["replay"][name]
    for opened in (
        loaded,
        jrp.upgrade(from_flax, like=like),
        flax.serialization.from_bytes({"replay": {name: like}}, data)["replay"][name],
    ):
        assert_same_behaviour(kind, opened, rebuilt)
    if READS_ARCHIVES:
        from_orbax = without_a_target(folder / "orbax")["replay"][name]
        assert_same_behaviour(kind, jrp.upgrade(from_orbax, like=like), rebuilt)


def test_a_released_buffer_stores_the_steps_that_were_added(folder):
    stored = jrp.peek(jrp.load(folder / "save" / "plain")).data
    added = released.steps(42, 50)
    for field in ("obs", "action", "reward", "terminated", "next_obs"):
        np.testing.assert_array_equal(getattr(stored, field), getattr(added, field))


def test_a_released_ring_stores_the_items_that_were_added(folder):
    require_dtype("int4")
    items = jrp.peek(jrp.load(folder / "save" / "ring")).data
    chex.assert_trees_all_equal(items, released.ring_items(30, 50))


@pytest.mark.skipif(not READS_ARCHIVES, reason="this Orbax is older than the archives")
@pytest.mark.parametrize("layout", ["cpu", "tpu"])
@pytest.mark.parametrize("name", ["plain", "rich", "ring", "normalizer"])
@pytest.mark.slow
def test_orbax_restores_directly_or_its_error_mentions_upgrade(folder, name, layout):
    with laid_out_for(layout):
        rebuilt = released.VALUES[name]()
    saved = without_a_target(folder / "orbax")
    like = saved | {"replay": saved["replay"] | {name: rebuilt}}
    restore = functools.partial(own_checkpoints.restore, folder / "orbax", like)
    # "rich" and "ring" contain bfloat16, float8 or int4 leaves. Later releases store those dtypes
    # as integers and release 0.1 did not, so those arrays differ in its archive.
    same_arrays = layout == "cpu" and (name == "plain" or "0.1.0" not in folder.name)
    if name == "normalizer" or same_arrays:
        assert_same_behaviour(name, restore()["replay"][name], rebuilt)
    else:
        # The ring's sum tree has fewer levels on a TPU, and some versions notice that first.
        levels_differ = (name, layout) == ("ring", "tpu") and own_checkpoints.CHECKS_LISTS_FIRST
        with pytest.raises(
            ValueError, match="Expected list" if levels_differ else "jaxreplay_upgrade"
        ):
            restore()
