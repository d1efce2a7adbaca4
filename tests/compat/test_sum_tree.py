"""The drop-in's sum tree, compared with a plain array of leaves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreplay.compat.flashbax._heap import Heap, draw_leaves
from jaxreplay.compat.flashbax.buffers import sum_tree
from tests.helpers import KEY, assert_frequencies


def tree_of(values):
    return sum_tree.set_batch_scan(sum_tree.init(len(values)), np.arange(len(values)), values)


def all_sums(leaves, depth):
    levels = [np.pad(leaves, (0, 2**depth - len(leaves)))]
    while len(levels[0]) > 1:
        levels.insert(0, levels[0][::2] + levels[0][1::2])
    return np.concatenate(levels)


@pytest.mark.parametrize(("capacity", "count"), [(1000, 3), (1, 2), (2, 1), (40, 1), (70_000, 64)])
@pytest.mark.quick_cases(0)
@pytest.mark.gate_cases(4)
def test_every_node_is_exactly_the_sum_of_its_children(capacity, count):
    rng, leaves = np.random.default_rng(0), np.zeros(capacity, np.float32)
    tree = sum_tree.init(capacity)
    for _ in range(30):
        # Neighbours share ancestors, and some leaves are named twice.
        index = (rng.integers(capacity) + rng.integers(0, 20, count)) % capacity
        values = np.float32(10 ** rng.uniform(-6, 6, count))
        tree = sum_tree.set_batch_bincount(tree, index, values)
        for leaf, value in zip(index, values, strict=True):
            leaves[leaf] = value
    np.testing.assert_array_equal(tree.nodes, all_sums(leaves, tree.tree_depth))


def test_a_query_finds_the_leaf_that_covers_it():
    tree = tree_of(np.float32([0, 1, 0, 3, 4, 0, 0, 0, 0]))
    found = sum_tree.sample(tree, query_value=jnp.array([0, 0.1, 0.125, 0.49, 0.5, 1.0]))
    assert found.tolist() == [1, 1, 3, 3, 4, 4]


def test_nans_and_indices_out_of_range_are_ignored():
    tree = sum_tree.set_batch_scan(tree_of(np.ones(3)), [0, -1, 4], np.array([np.nan, 5, 5]))
    assert sum_tree.get(tree, np.arange(5)).tolist() == [1, 1, 1, 0, 0]
    assert tree.nodes[0] == 3


def test_a_tree_has_the_dtype_that_it_is_given():
    tree = sum_tree.set_batch_scan(sum_tree.init(2, dtype=jnp.float16), [1], np.array([2.5]))
    assert tree.dtype == tree.nodes.dtype == tree.max_recorded_priority.dtype == jnp.float16
    assert sum_tree.sample(tree, KEY) == 1
    assert sum_tree.init(2).dtype == jnp.float32


def test_a_batch_is_stratified():
    values = np.random.default_rng(0).random(200)
    counts = np.bincount(sum_tree.stratified_sample(tree_of(values), 5000, KEY), minlength=200)
    assert np.abs(counts - 5000 * values / values.sum()).max() < 2


def many_draws(values, batches, batch_size):
    nodes = jnp.asarray(all_sums(np.float32(values), (len(values) - 1).bit_length()))
    draw = jax.vmap(lambda nodes, key: draw_leaves(Heap(nodes), key, batch_size).leaf, (None, 0))
    return np.asarray(jax.jit(draw)(nodes, jax.random.split(KEY, batches)))


@pytest.mark.slow
def test_every_row_of_a_batch_is_a_fair_draw():
    for row in many_draws(np.arange(1, 25), 5000, 6).T:
        assert_frequencies(np.bincount(row, minlength=24), np.arange(1, 25))


@pytest.mark.slow
@pytest.mark.parametrize(("batches", "batch_size"), [(2**18, 1), (2**10, 256)])
def test_more_leaves_than_a_float32_can_tell_apart(batches, batch_size):
    pattern = np.arange(2**12) % 16 != 5
    drawn = many_draws(np.tile(pattern, 2**13), batches, batch_size).ravel()
    assert_frequencies(np.bincount(drawn % 2**12, minlength=2**12), pattern)
    assert_frequencies(np.bincount(drawn >> 17), np.ones(256))


@pytest.mark.slow
def test_a_few_leaves_of_a_deep_tree_have_their_probabilities():
    values, used = np.zeros(2**20), np.array([0, 1, 700, 5000, 5001, 2**19, 2**20 - 1])
    values[used] = 3, 0.01, 1, 200, 0.5, 7, 0.1
    assert_frequencies(np.bincount(many_draws(values, 4096, 64).ravel())[used], values[used])
