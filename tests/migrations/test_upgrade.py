"""Tests of `upgrade`, which rebuilds a buffer from the raw arrays of a user's checkpoint."""

import itertools

import chex
import flax.serialization
import jax
import numpy as np
import pytest

import jaxreplay as jrp
from tests import own_checkpoints
from tests.helpers import KEY, PLAIN, counting_ring, over, step
from tests.layouts import LAYOUTS, laid_out_for
from tests.migrations import released
from tests.versions import needs_shards, require_dtype


def raw(value):
    return flax.serialization.msgpack_restore(flax.serialization.to_bytes(value))


@pytest.mark.slow
def test_upgrade_converts_between_all_layouts_bit_for_bit():
    require_dtype("int4")
    priority = np.random.default_rng(0).random((2, 1500, 2), np.float32)
    items = released.ring_items(0, 1500) | {"wide": np.ones((1500, 2, 10, 10), np.float32)}

    def agent(priority):
        ring = jrp.init_ring(
            jax.tree.map(lambda x: x[0, 0], items), 2200, num_envs=2, priority=PLAIN
        )
        return jrp.extend(ring, items, priority=priority)

    stacks = {}
    for layout in LAYOUTS:
        with laid_out_for(layout):
            stacks[layout] = jax.vmap(agent)(priority)
    for source, target in itertools.permutations(LAYOUTS, 2):
        upgraded = jrp.upgrade(
            raw(stacks[source]), like=jax.eval_shape(lambda x: x, stacks[target])
        )
        chex.assert_trees_all_equal(upgraded, stacks[target], strict=True)


@pytest.mark.parametrize(("source", "target"), [("cpu", "tpu"), ("tpu", "cpu")])
@pytest.mark.skipif(not own_checkpoints.SAVES_KEYS, reason="this Orbax cannot save keys")
def test_upgrade_converts_prng_keys_from_an_orbax_checkpoint(source, target, tmp_path):
    keys = jax.random.split(KEY, 3)
    with laid_out_for(source):
        own_checkpoints.save(tmp_path / "own", jrp.extend(jrp.init_ring(KEY, 3), keys))
    with laid_out_for(target):
        ring = jrp.upgrade(own_checkpoints.restore(tmp_path / "own"), like=jrp.init_ring(KEY, 3))
    assert (jrp.peek(ring).data == keys).all()


@needs_shards
def test_the_result_is_on_the_devices_of_like():
    items = np.arange(12).reshape(3, 4)
    ring = jrp.extend(jrp.init_ring(0, 12, num_envs=4), items)
    sharding = over(2)

    def empty():
        return jrp.init_ring(0, 12, num_envs=4, device=sharding)

    for like in (empty(), jax.eval_shape(empty)):
        sharded = jrp.upgrade(flax.serialization.to_state_dict(ring), like=like)
        assert all(leaf.sharding == sharding for leaf in jax.tree.leaves(sharded))
        np.testing.assert_array_equal(jrp.peek(sharded).data, items)
    single = jrp.upgrade(raw(sharded), like=ring)
    chex.assert_trees_all_equal(single, ring)


def test_donating_the_result_leaves_the_original_state_usable():
    ring = jrp.extend(jrp.init_ring(0, 12), np.arange(12))
    jrp.clear(jrp.upgrade(flax.serialization.to_state_dict(ring), like=ring), donate=True)
    assert jrp.size(ring) == 12


def with_layout(state, fingerprint):
    return state | {"_layout": {fingerprint: np.zeros(1, bool)}}


@pytest.mark.parametrize(
    ("change", "like", "message"),
    [
        (dict, lambda: jrp.init_ring(0, 5), "capacity of each environment is 4, and not 5"),
        (dict, lambda: jrp.init_ring(0, 8, num_envs=2), "number of environments is 1, and not 2"),
        (dict, lambda: jrp.init_ring(0.0, 4), "shapes and dtypes"),
        (dict, lambda: jrp.init_ring({"x": 0}, 4), "no _items/items/x"),
        (dict, lambda: jrp.init_ring(0, 4, priority=PLAIN), "priorities is False"),
        (dict, lambda: jrp.init(step(0, 0), 4), "no _observations"),
        (dict, lambda: jrp.Normalizer.init(0.0), "no _moments"),
        (dict, jax.vmap(lambda: jrp.init_ring(0, 4), axis_size=2), r"expected .* \(2, 1\)"),
        (lambda x: {"replay": x}, lambda: counting_ring(4), r"\['replay'\]. Pass the entry"),
        (lambda x: with_layout(x, "v99_"), lambda: counting_ring(4), "a newer jaxreplay"),
        (lambda x: x | {"_items": {"items": np.ones(3)}}, lambda: counting_ring(4), "no layout"),
    ],
)
def test_a_state_that_does_not_match_like_raises(change, like, message):
    with pytest.raises(ValueError, match=message):
        jrp.upgrade(change(raw(counting_ring(4))), like=like())


def test_a_saved_normalizer_with_more_leaves_than_like_raises():
    with pytest.raises(ValueError, match="more leaves"):
        jrp.upgrade(raw(jrp.Normalizer.init([0.0, 0.0])), like=jrp.Normalizer.init([0.0]))


def test_arguments_of_the_wrong_type_raise():
    with pytest.raises(TypeError, match="nested dict"):
        jrp.upgrade(b"bytes", like=counting_ring(4))
    with pytest.raises(TypeError, match="like must be a Buffer"):
        jrp.upgrade({}, like={"replay": counting_ring(4)})
