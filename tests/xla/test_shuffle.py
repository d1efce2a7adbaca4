"""Tests that the shuffle and the hashed random numbers are uniform and independent."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from jaxreplay.xla.random import expand, permute, random_words, words_to_permute
from tests.helpers import KEY, assert_frequencies, counting_ring


@pytest.mark.gate
@pytest.mark.parametrize("partitionable", [True, False])
def test_the_random_words_are_those_of_jax(partitionable):
    keys = jax.random.split(KEY)[1], jax.random.PRNGKey(7), jax.random.key(7, impl="rbg")
    with jax.threefry_partitionable(partitionable):
        for key, count in itertools.product(keys, (1, 4, 49)):
            actual = jax.jit(random_words, static_argnums=1)(key, count)
            np.testing.assert_array_equal(actual, jax.random.bits(key, (count,), jnp.uint32))


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(jax, "debug_key_reuse"), reason="JAX cannot check for reused keys")
def test_jax_notices_a_key_that_is_used_for_two_draws():
    ring = counting_ring(4)
    with jax.debug_key_reuse(True):
        jax.jit(lambda key: jrp.draw(ring, key, 2))(jax.random.key(0))
        with pytest.raises(jax.errors.KeyReuseError):
            jax.jit(lambda key: [jrp.draw(ring, key, 2) for _ in range(2)])(jax.random.key(0))


def permutations(size, count):
    words = jax.random.bits(KEY, (count, words_to_permute(size)), jnp.uint32)
    return np.asarray(jax.jit(jax.vmap(lambda w: permute(jnp.arange(size), size, w)))(words))


@pytest.mark.parametrize("size", [1, 2, 7, 64, 1001])
def test_permute_returns_a_permutation(size):
    assert (np.sort(permutations(size, 20)) == np.arange(size)).all()


@pytest.mark.parametrize("size", [2, 3, 4, 5, 6])
@pytest.mark.slow
def test_every_order_of_a_few_items_is_equally_likely(size):
    _, counts = np.unique(permutations(size, 100_000), axis=0, return_counts=True)
    assert len(counts) == math.factorial(size)
    assert_frequencies(counts, np.ones(len(counts)))


@pytest.mark.parametrize(("size", "gap"), [(16, 1), (16, 8), (100, 1)])
@pytest.mark.slow
def test_two_positions_land_on_every_pair_of_places_equally_often(size, gap):
    orders = permutations(size, 100_000)
    pairs = orders[:, 0] * size + orders[:, gap]
    assert_frequencies(np.bincount(pairs, minlength=size**2), 1 - np.eye(size).ravel())


@pytest.mark.parametrize("gap", [1, 2, 256])
@pytest.mark.parametrize("shift", [0, 28])
def test_expanded_words_are_pairwise_independent(gap, shift):
    digits = np.asarray(expand(jax.random.bits(KEY, (2,), jnp.uint32), 2**20) >> shift) & 15
    assert_frequencies(np.bincount(digits[:-gap] * 16 + digits[gap:]), np.ones(256))
