import chex
import jax
import jax.numpy as jnp
import pytest

import jaxreplay as jrp
from tests.helpers import KEY, PLAIN, filled, path, step

STEPS = [*path(0, 4), step(4, 5, terminated=True), *path(10, 15)]
STARTS = jrp.Starts(3, burn_in=1, cross_episodes=True)


def test_the_options_default_to_those_of_the_starts():
    buffer = filled(STEPS, starts=STARTS, priority=PLAIN)
    drawn = jrp.draw(buffer, KEY, 16, beta=0.5)
    found = jax.jit(lambda buffer: jrp.sample_sequences(buffer, KEY, 16, beta=0.5))(buffer)
    chex.assert_trees_all_equal(
        found, jrp.sequences(buffer, drawn, 3, burn_in=1, cross_episodes=True)
    )
    assert found.valid.all()


def test_an_argument_overrides_the_starts():
    buffer = filled(STEPS, starts=STARTS)
    found = jrp.sample_sequences(buffer, KEY, 16, 5, burn_in=0, cross_episodes=False)
    chex.assert_trees_all_equal(found, jrp.sequences(buffer, jrp.draw(buffer, KEY, 16), 5))


def test_sample_sequences_reads_a_ring_under_vmap():
    ring = jrp.extend(jrp.init_ring(0, 4, starts=jrp.Starts(3)), jnp.arange(3))
    found = jax.vmap(lambda key: jrp.sample_sequences(ring, key, 1))(jax.random.split(KEY))
    assert found.data.tolist() == [[[0], [1], [2]]] * 2


@pytest.mark.parametrize("starts", [None, jrp.Starts(episodes=True)])
def test_sample_sequences_raises_if_neither_the_call_nor_starts_gives_a_length(starts):
    with pytest.raises(ValueError, match="needs a length"):
        jrp.sample_sequences(jrp.init(STEPS[0], 8, starts=starts), KEY, 1)
