"""A donated step's temporary memory does not grow with capacity."""

import jax
import jax.numpy as jnp
import pytest

import jaxreplay as jrp
from tests.helpers import KEY, step

ENVS = 4
EXAMPLE = step(jnp.zeros(17), jnp.zeros(17), action=jnp.zeros(6), extras={"logp": 0.0})
OPTIONS = {
    "plain": {},
    "evicting": {"min_episode_length": 8},
    "stacked": {"frame_stack": jrp.FrameStack(4)},
}


def batched(tree, size):
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (size, *jnp.shape(x))), tree)


def add_then_sample(buffer, inputs):
    transition, mask, key = inputs
    buffer = jrp.add(buffer, transition, mask=mask)
    return buffer, jrp.sample(buffer, key, 32, n_step=3, gamma=0.9)


def add_twice_then_sample(buffer, inputs):
    transition, mask, _ = inputs
    return add_then_sample(jrp.add(buffer, transition, mask=~mask), inputs)


def extend_then_sample(buffer, inputs):
    return add_then_sample(jrp.extend(buffer, batched(inputs[0], 3)), inputs)


def temporary_bytes(cycle, transformations, capacity, options):
    buffer = jax.eval_shape(lambda: jrp.init(EXAMPLE, capacity, num_envs=ENVS, **options))
    inputs = batched(EXAMPLE, ENVS), jnp.ones(ENVS, bool), KEY
    if "scan" in transformations:
        inputs = batched(inputs, 5)
        cycle = jax.tree_util.Partial(jax.lax.scan, cycle)
    if "vmap" in transformations:
        buffer = jax.eval_shape(lambda b: batched(b, 3), buffer)
        inputs, cycle = batched(inputs, 3), jax.vmap(cycle)
    compiled = jax.jit(cycle, donate_argnums=0).lower(buffer, inputs).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def assert_flat(cycle, transformations, options):
    small, large = (temporary_bytes(cycle, transformations, n, options) for n in (2**14, 2**20))
    assert large <= small + 1024


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("transformations", ["alone", "scan", "vmap", "vmap of scan"])
def test_add_then_sample(transformations, options):
    assert_flat(add_then_sample, transformations, options)


@pytest.mark.parametrize("cycle", [add_twice_then_sample, extend_then_sample])
@pytest.mark.parametrize("transformations", ["alone", "vmap of scan"])
def test_several_writes_in_one_step(cycle, transformations):
    assert_flat(cycle, transformations, OPTIONS["stacked"])
