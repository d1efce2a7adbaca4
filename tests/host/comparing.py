"""Helpers that compare a `Replay` with a pure buffer."""

import jax
import numpy as np
import pytest

import jaxreplay as jrp

PATIENCE = 60  # seconds after which a test fails instead of hanging


def assert_same(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for (path, a), b in zip(
        jax.tree_util.tree_leaves_with_path(got), jax.tree.leaves(expected), strict=True
    ):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), path
        if jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes(), (path, a, b)


def assert_samples_alike(replay, buffer, seed=0):
    """Checks that one key gives equal batches and equal sequences, and returns the batch."""
    key, window = jax.random.key(seed), {"burn_in": 1, "cross_episodes": bool(seed % 2)}
    assert len(replay) == jrp.size(buffer)
    assert replay.can_sample() == jrp.can_sample(buffer)
    if not replay.can_sample():
        with pytest.raises(ValueError, match="nothing to sample"):
            replay.sample(1)
        return jrp.sample(buffer, key, 32)
    assert_same(
        replay.sample_sequences(8, 4, key=key, **window),
        jrp.sample_sequences(buffer, key, 8, 4, **window),
    )
    batch = replay.sample(32, key=key, n_step=3, gamma=0.5)
    assert_same(batch, jrp.sample(buffer, key, 32, n_step=3, gamma=0.5))
    return batch
