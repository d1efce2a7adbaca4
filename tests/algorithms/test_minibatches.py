import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from tests.helpers import KEY, assert_frequencies

ROWS = np.arange(24).reshape(6, 4)


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True)
    def test_each_row_appears_once_and_its_leaves_stay_together(self):
        data = {"id": ROWS, "obs": ROWS[..., None] * np.ones(3)}
        batches = self.variant(lambda data, key: jrp.minibatches(data, key, 8))(data, KEY)
        assert batches["obs"].shape == (3, 8, 3)
        assert sorted(batches["id"].ravel().tolist()) == list(range(24))
        np.testing.assert_array_equal(batches["obs"][..., 2], batches["id"])


def test_keep_time_shuffles_environments_in_the_same_order_as_batch_dims_1():
    batches = jrp.minibatches(ROWS, KEY, 2, keep_time=True)
    envs = jrp.minibatches(np.arange(4), KEY, 2, batch_dims=1)
    assert sorted(envs.ravel().tolist()) == [0, 1, 2, 3]
    np.testing.assert_array_equal(batches, ROWS[:, envs].swapaxes(0, 1))


@pytest.mark.parametrize(("rows", "batch_size", "orders"), [(2, 1, 2), (3, 3, 6), (5, 4, 120)])
@pytest.mark.slow
def test_every_order_is_equally_likely(rows, batch_size, orders):
    def epoch(key):
        return jrp.minibatches(jnp.arange(rows), key, batch_size, batch_dims=1, drop_remainder=True)

    _, counts = np.unique(
        jax.vmap(epoch)(jax.random.split(KEY, 20_000)), axis=0, return_counts=True
    )
    assert len(counts) == orders
    assert_frequencies(counts, np.ones(orders))


def test_minibatches_uses_no_sort_operation():
    assert "sort" not in str(
        jax.make_jaxpr(lambda key: jrp.minibatches(ROWS, key, 8))(KEY)
    ).replace("sorted", "")


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (np.zeros(5), {"batch_dims": 1}, "drop_remainder"),
        (np.zeros(3), {"batch_dims": 1, "drop_remainder": True}, "more than"),
        (np.zeros(8), {}, "2 axes"),
        (np.zeros((4, 6)), {"keep_time": True}, "6 environments"),
        (np.zeros(8), {"keep_time": True, "batch_dims": 1}, "batch_dims"),
        ({"a": ROWS, "b": ROWS.T}, {}, r"data\['b'\] has shape \(4, 6\)"),
        (np.full((2, 2), 2**40), {}, "cannot hold"),
        ({}, {}, "at least one array"),
    ],
)
def test_minibatches_raises_for_invalid_data_or_options(data, options, message):
    with pytest.raises(ValueError, match=message):
        jrp.minibatches(data, KEY, 4, **options)
