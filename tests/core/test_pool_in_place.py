"""A donated step on a pool copies no large array, and needs little temporary memory."""

import jax.numpy as jnp
import pytest

import jaxreplay as jrp
from tests.core.test_in_place import batched, prepare
from tests.versions import temporary_bytes

pytestmark = pytest.mark.slow


def insert(pool, inputs, count=16):
    item, mask, key = inputs
    items, mask = batched((item, mask), count)
    return jrp.insert(pool, items, key, score=items.reward if has_scores(pool) else None, mask=mask)


def has_scores(pool):
    return "LowestScore" in repr(pool)


def update(pool, batch):
    error = batch.data.obs.sum(1)
    if has_scores(pool):
        pool = jrp.update_scores(pool, batch.index, error + jrp.scores(pool, batch.index))
    return jrp.update_priorities(pool, batch.index, error)


def insert_then_sample(pool, inputs):
    pool = insert(insert(pool, inputs, 1), inputs, 600)
    batch = jrp.sample(pool, inputs[2], 32)
    return update(pool, batch), batch


def sample_update_insert(pool, inputs):
    pool, batch = jrp.finish_reads(pool, jrp.sample(pool, inputs[2], 32))
    pool = jrp.update_items(update(pool, batch), batch.index, {"reward": batch.data.obs[:, 0]})
    return insert(pool, inputs), batch


def sample_insert_update(pool, inputs):
    pool, batch = jrp.finish_reads(pool, jrp.sample(pool, inputs[2], 32, uniform=True))
    return update(insert(pool, inputs), batch), jnp.sum(batch.data.next_obs)


CYCLES = [insert_then_sample, sample_update_insert, sample_insert_update]
RULES = [pytest.param(rule, id=str(rule)) for rule in (jrp.LowestScore(), jrp.Reservoir())]


def prepare_pool(cycle, transformations, capacity, rule):
    def init(example, capacity, num_envs):
        return jrp.init_pool(example, capacity, evict=rule, priority=jrp.Prioritized())

    return prepare(cycle, transformations, capacity, {"num_envs": None}, init)


@pytest.mark.parametrize("transformations", ["alone", "vmap of scan"])
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("cycle", CYCLES)
@pytest.mark.gate_cases(1, 6)
def test_a_step_on_a_pool_runs_in_place(cycle, rule, transformations):
    prepared = prepare_pool(cycle, transformations, 2**24, rule)
    jrp.testing.assert_in_place(*prepared)
    assert temporary_bytes(*prepared) < 2**21
