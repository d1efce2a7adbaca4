"""Every function gives the same result under jit, scan, vmap, pmap and shard_map."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import jaxreplay as jrp
from tests.helpers import KEY, PLAIN, devices, pick
from tests.scripts import IN_THE_LOG, Setup, recorded, stack
from tests.versions import shard_map

pytestmark = pytest.mark.slow

SETUP = Setup(16, 2, min_episode_length=4, stack=3, n_step=3)
DATA = [recorded(SETUP, seed, steps=20)[:2] for seed in range(2)]
KEYS = jax.random.split(KEY)
GAMMAS = jnp.array([0.5, 0.25])


def use_everything(data, key, gamma):
    steps, mask = data
    buffer = jrp.extend(SETUP.buffer(priority=PLAIN, starts=jrp.Starts(2)), steps, mask=mask)
    chosen = jrp.draw(buffer, key, (2, 8), beta=gamma)
    buffer, chosen = jrp.finish_reads(buffer, chosen)
    buffer = jrp.update_priorities(buffer, chosen, jnp.arange(16).reshape(2, 8))
    buffer = jrp.add(buffer, jax.tree.map(lambda x: x[0], steps), mask=mask[0])
    window = jrp.sequences(buffer, jrp.draw(buffer, key, 4, per_env=True, beta=0), 3, burn_in=1)
    buffer = jrp.update_extras(buffer, window.index, -window.extras)
    side, _ = jrp.validation_split(key, gamma)
    in_epoch = jrp.draw_epoch(buffer, key, 0, (2, 4), bootstrap=key, split=side)
    ring = jrp.extend(jrp.init_ring(0, 8, num_envs=2), steps.extras, mask=mask)
    ring, taken = jrp.pop(ring, 2)
    ring, accepted = jrp.push(ring, steps.extras[0])
    return (
        window.replace(weight=None),
        jrp.relabel(buffer, key, in_epoch, IN_THE_LOG, share=gamma, n_step=2, gamma=gamma),
        jrp.future(buffer, key, in_epoch, strategy="geometric", gamma=gamma),
        jrp.num_batches(buffer, 2, split=side),
        jrp.sample_mixed((ring, jrp.add(ring, steps.extras[1])), key, 4, shares=(gamma, 1)),
        (taken, accepted, jrp.peek(ring), jrp.sample(ring, key, 4, per_env=True).data),
        jrp.minibatches(steps.obs, key, 10),
        jrp.transitions(buffer, chosen, n_step=SETUP.n_step, gamma=gamma),
        jrp.sample(buffer, key, 8, gamma=gamma, uniform=True),
        jrp.draw(buffer, key, 8, beta=0).probability,
        jrp.stats(buffer),
        jrp.can_sample(buffer, 12),
        jrp.size(jrp.clear(buffer)),
    )


@pytest.fixture(scope="module")
def one_by_one():
    return stack([use_everything(*args) for args in zip(DATA, KEYS, GAMMAS, strict=True)])


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_jit_gives_the_same_results(self):
        args = DATA[0], KEY, 0.5
        chex.assert_trees_all_equal(self.variant(use_everything)(*args), use_everything(*args))


def test_vmap_gives_the_same_results(one_by_one):
    chex.assert_trees_all_equal(jax.vmap(use_everything)(stack(DATA), KEYS, GAMMAS), one_by_one)


def test_scan_gives_the_same_results(one_by_one):
    scanned = jax.lax.map(lambda x: use_everything(*x), (stack(DATA), KEYS, GAMMAS))
    chex.assert_trees_all_equal(scanned, one_by_one)


@pytest.mark.gate
def test_pmap_gives_the_same_results(one_by_one):
    result = jax.pmap(use_everything, devices=devices(2))(stack(DATA), KEYS, GAMMAS)
    chex.assert_trees_all_equal(jax.device_get(result), one_by_one)


def test_shard_map_gives_the_same_results(one_by_one):
    mesh, spec = Mesh(np.array(devices(2)), "agents"), PartitionSpec("agents")
    sharded = shard_map(jax.vmap(use_everything), mesh=mesh, in_specs=spec, out_specs=spec)
    result = jax.jit(sharded)(stack(DATA), KEYS, GAMMAS)
    chex.assert_trees_all_equal(jax.device_get(result), one_by_one)


def test_a_growing_buffer_and_schedules_trace_once():
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def train_step(buffer, step, mask, gamma, beta):
        buffer = jrp.add(buffer, step, mask=mask)
        return buffer, jrp.sample(buffer, KEY, 4, n_step=2, gamma=gamma, beta=beta)

    buffer = empty = SETUP.buffer(priority=PLAIN)
    for t in range(20):
        buffer, batch = train_step(buffer, *pick(DATA[0], t), 1 - t / 40, t / 20)
        if t == 10:
            buffer = jrp.clear(buffer)
    assert batch.valid.all()
    chex.assert_trees_all_equal_shapes_and_dtypes(buffer, empty)


def test_legacy_and_typed_keys_agree():
    buffer = jrp.extend(SETUP.buffer(), DATA[0][0], mask=DATA[0][1])
    typed = jrp.sample(buffer, jax.random.key(3), 8)
    chex.assert_trees_all_equal(jrp.sample(buffer, jax.random.PRNGKey(3), 8), typed)
    assert jrp.sample(buffer, jax.random.key(3, impl="rbg"), 8).valid.all()
