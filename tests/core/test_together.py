"""Discounts, episode starts, `shift` and updates work together, on every layout and sharding."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import jaxreplay as jrp
from tests.core.test_against_model import assert_rows_match
from tests.helpers import KEY, PLAIN, devices, over, pick
from tests.layouts import accelerator_code, laid_out_for
from tests.scripts import IN_THE_LOG, Setup, recorded, stack
from tests.versions import needs_shards, shard_map, use_mesh

pytestmark = pytest.mark.slow

SETUP = Setup(24, 2, min_episode_length=3, stack=2, reward_shape=(2,), discount_shape=(2,))
RULE = jrp.Starts(episodes=True)
STEPS, MASK, MODEL = recorded(SETUP, 1, steps=40)


def filled_buffer(**options):
    return jrp.extend(SETUP.buffer(starts=RULE, priority=PLAIN, **options), STEPS, mask=MASK)


def use_all(buffer, k):
    """Calls many functions on `buffer`, with `k` as a traced step count, and returns the results.

    No result depends on a random choice, because a sharded buffer would sample different rows.
    """
    stored = jrp.peek(buffer).index
    where = jrp.locate(buffer, stored)
    index = jrp.shift(buffer, stored, k - 3, clip=True).where(where.finished, stored)
    buffer = jrp.update_rewards(buffer, index, jnp.stack([where.step, where.env], -1))
    buffer = jrp.update_priorities(buffer, index, where.age)
    buffer = jrp.extend(buffer, pick(STEPS, np.s_[:3]), mask=MASK[:3])
    horizon = {"n_step": k, "max_n_step": 3, "gamma": 0.5}
    around = jrp.shift(buffer, index[None], jnp.arange(-1, 2).reshape(3, 1, 1))
    batch = jrp.relabel(buffer, KEY, index, IN_THE_LOG, share=1, goal=around[2], **horizon)
    newest = jrp.draw(buffer, KEY, 2, newest=k // k, uniform=True, per_env=True)
    return (
        where,
        batch.target(batch.reward),
        jrp.priorities(buffer, around),
        jrp.sequences(buffer, newest, 4),
        jrp.stats(buffer),
    )


@pytest.fixture(scope="module")
def expected():
    return stack([use_all(filled_buffer(), k) for k in (1, 2)])


def assert_same(actual, expected):
    chex.assert_trees_all_equal(jax.device_get(actual), expected)


def test_jit_scan_and_vmap_give_the_same_results(expected):
    both = stack([filled_buffer()] * 2), jnp.array([1, 2])
    assert_same(jax.jit(jax.vmap(use_all))(*both), expected)
    assert_same(jax.lax.map(lambda args: use_all(*args), both), expected)


@pytest.mark.parametrize("layout", ["gpu", "tpu", "tpu, grouped"])
def test_gpu_and_tpu_layouts_give_the_same_results(expected, layout):
    with accelerator_code(), laid_out_for(layout):
        assert_same(jax.jit(use_all)(filled_buffer(), 2), pick(expected, 1))


@needs_shards
@pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])
@pytest.mark.gate_cases(0)
def test_a_sharded_buffer_gives_the_same_results(expected, explicit):
    buffer = filled_buffer(device=over(2, explicit))
    with use_mesh(over(2, explicit).mesh):
        assert_same(jax.jit(use_all)(buffer, 2), pick(expected, 1))
    batch = jrp.sample(buffer, KEY, 256, newest=2, uniform=True, n_step=2, max_n_step=3, gamma=0.5)
    assert set(batch.extras.tolist()) == MODEL.newest(2, MODEL.starts(RULE))
    assert_rows_match(batch, MODEL, 2, 0.5)


def test_shard_map_gives_the_same_results(expected):
    mesh = jax.sharding.Mesh(np.array(devices(2)), "agents")
    mapped = shard_map(
        jax.vmap(use_all),
        mesh=mesh,
        in_specs=PartitionSpec("agents"),
        out_specs=PartitionSpec("agents"),
    )
    assert_same(jax.jit(mapped)(stack([filled_buffer()] * 2), jnp.array([1, 2])), expected)


def test_a_loaded_checkpoint_gives_the_same_results(expected, tmp_path):
    jrp.save(tmp_path, filled_buffer())
    for like in (None, jax.eval_shape(filled_buffer)):
        assert_same(use_all(jrp.load(tmp_path, like), 2), pick(expected, 1))
    with pytest.raises(ValueError, match="starts is"):
        jrp.load(tmp_path, SETUP.buffer(starts=jrp.Starts(), priority=PLAIN))
