"""Tests of common mistakes, and of corner cases in which a simple implementation goes wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from tests.helpers import (
    KEY,
    assert_frequencies,
    counting_ring,
    filled,
    path,
    pick,
    step,
    with_priorities,
)


@pytest.mark.parametrize("scale", [1e-37, 1e-35, 1e-20, 1e25])
def test_very_small_or_large_priorities_keep_their_proportions(scale):
    batch = jrp.sample(with_priorities(np.array([1, 2, 3]) * scale), KEY, 6000)
    np.testing.assert_allclose(np.bincount(batch.obs), [1000, 2000, 3000], atol=2)
    np.testing.assert_allclose(batch.probability, (np.asarray(batch.obs) + 1) / 6, rtol=1e-5)


def test_per_env_sampling_keeps_proportions_in_an_environment_with_tiny_priorities():
    priorities = np.tile(np.arange(1, 41), 2) * np.repeat([1e-36, 1], 40)
    drawn = jrp.sample(with_priorities(priorities, num_envs=2), KEY, 20_000, per_env=True).obs
    assert_frequencies(np.bincount(drawn), np.tile(np.arange(1, 41), 2))


@pytest.mark.parametrize(
    ("priorities", "any_env", "every_env"),
    [([0, 0, 0, 0], False, False), ([0, 0, 0, 2], True, False), ([1, 0, 0, 2], True, True)],
)
def test_can_sample_needs_a_nonzero_priority(priorities, any_env, every_env):
    buffer = with_priorities(np.float32(priorities), num_envs=2, capacity=1000)
    assert jrp.can_sample(buffer) == jax.jit(jrp.can_sample)(buffer) == any_env
    assert jrp.draw(buffer, KEY, 4).valid.all() == any_env
    assert jrp.can_sample(buffer, per_env=True) == every_env


def test_indices_compare_row_by_row():
    ring = counting_ring(3, capacity=4)
    before, after = (jrp.peek(x).index for x in (ring, jrp.extend(ring, np.arange(4))))
    swapped = pick(before, np.array([1, 0, 2, 3]))
    assert (before == swapped).tolist() == [False, False, True, True]
    assert jax.jit(lambda a, b: a != b)(before, swapped).tolist() == [True, True, False, False]
    assert (before == pick(before, 1)).tolist() == [False, True, False, False]
    # These indices refer to the same slots as `before`, but to newer transitions.
    assert not (before == pick(after, np.array([1, 2, 3, 0]))).any()
    assert before != "an index"
    with pytest.raises(ValueError, match=r"shapes \(4,\) and \(4, 1\)"):
        _ = before == pick(before, np.s_[:, None])


@pytest.mark.parametrize("outer_jit", [False, True])
def test_using_a_donated_buffer_raises_a_clear_error(outer_jit, tmp_path):
    buffer = filled(path(0, 2))
    if outer_jit:
        jax.jit(jrp.add, donate_argnums=0)(buffer, jax.tree.map(jnp.asarray, step(2, 3)))
    else:
        jrp.add(buffer, step(2, 3), donate=True)
    for use in (
        lambda: jrp.add(buffer, step(3, 4)),
        lambda: jrp.sample(buffer, KEY, 1),
        lambda: jrp.size(buffer),
        lambda: jrp.save(tmp_path, buffer),
    ):
        with pytest.raises(RuntimeError, match=r"buffer was donated.*Assign"):
            use()
