"""Tests that `save`, `load` and `upgrade` work on the states of the flashbax drop-in."""

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from jaxreplay.compat import flashbax as fbx
from tests import own_checkpoints
from tests.backend import limit_chunks
from tests.compat.test_open_state import ITEMS, PRIORITISED, ChexState, one_to_five
from tests.helpers import KEY
from tests.migrations import released


def test_the_largest_priority_is_saved(tmp_path):
    state = PRIORITISED.add(PRIORITISED.init(0), np.array([1]))
    jrp.save(tmp_path / "state", PRIORITISED.set_priorities(state, [0], [9]))
    state = PRIORITISED.add(jrp.load(tmp_path / "state"), np.array([2]))
    assert PRIORITISED.sample(state, KEY).probabilities.tolist() == [0.5] * 8


@pytest.mark.parametrize("name", released.DROP_INS)
@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.quick_cases(1)
def test_a_loaded_state_equals_the_saved_state(tmp_path, monkeypatch, name, stacked):
    limit_chunks(monkeypatch, size=16)
    state = released.drop_in(name)
    state = jax.tree.map(lambda x: jnp.stack([x, x]), state) if stacked else state
    jrp.save(tmp_path / "state", state)
    for like in (None, jax.eval_shape(lambda: state)):
        loaded = jrp.load(tmp_path / "state", like=like)
        chex.assert_trees_all_equal(loaded, state)
        chex.assert_trees_all_equal_dtypes(loaded, state)
    assert jax.tree.structure(jrp.load(tmp_path / "state").ring) == jax.tree.structure(state.ring)


def test_loading_a_subclass_of_a_state_needs_like(tmp_path):
    state = ChexState(**one_to_five(), episodes=jnp.int32(7))
    jrp.save(tmp_path / "state", state)
    chex.assert_trees_all_equal(jrp.load(tmp_path / "state", like=state), state)
    with pytest.raises(ValueError, match="Pass like="):
        jrp.load(tmp_path / "state")


def test_like_must_have_the_saved_shapes(tmp_path):
    jrp.save(tmp_path / "state", one_to_five())
    with pytest.raises(ValueError, match="experience"):
        jrp.load(tmp_path / "state", like=fbx.make_item_buffer(9, 1, 1).init(0))


def test_flax_and_orbax_restore_a_state(tmp_path):
    state, like = one_to_five(PRIORITISED), PRIORITISED.init(0)
    own_checkpoints.save(tmp_path / "orbax", {"replay": state})
    raw = own_checkpoints.without_a_target(tmp_path / "orbax")["replay"]
    for restored in (
        own_checkpoints.restore(tmp_path / "orbax", {"replay": like})["replay"],
        jrp.upgrade(raw, like=like),
        flax.serialization.from_bytes(like, flax.serialization.to_bytes(state)),
    ):
        chex.assert_trees_all_equal(restored, state)
    chex.assert_trees_all_equal(PRIORITISED.sample(raw, KEY), PRIORITISED.sample(state, KEY))


@pytest.mark.extras
def test_states_and_orbax_checkpoints_of_the_real_flashbax_load(tmp_path):
    flashbax = pytest.importorskip("flashbax")
    theirs = one_to_five(flashbax.make_item_buffer(8, 1, 8, add_batches=True))
    jrp.save(tmp_path / "state", theirs)
    own_checkpoints.save(tmp_path / "orbax", {"replay": theirs})
    raw = own_checkpoints.without_a_target(tmp_path / "orbax")["replay"]
    for state in (jrp.load(tmp_path / "state"), jrp.upgrade(raw, like=ITEMS.init(0))):
        chex.assert_trees_all_equal({**state}, {**theirs})
    assert type(jrp.load(tmp_path / "state", like=theirs)) is type(theirs)
