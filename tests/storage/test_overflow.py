"""Counters and indices stay correct near their 32-bit limits.

The tests set private fields directly, because reaching the limits by adding would take hours.
"""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from jaxreplay.storage.headers import MAX_STEP
from jaxreplay.xla.indexing import wrap_backward, wrap_forward
from tests.helpers import contents, filled, path, step, stored


def with_generation(buffer, generation):
    return buffer.replace(_streams=buffer._streams.replace(lap=jnp.array([generation], jnp.uint32)))


@pytest.mark.parametrize("generation", [2**29 - 1, 2**30 - 1, 2**31 - 1, 2**32 - 2])
def test_only_overwritten_indices_go_stale_when_the_generation_overflows(generation):
    buffer = with_generation(filled(path(0, 4), capacity=4), generation)
    for t in range(4, 16):
        index = stored(buffer)
        buffer = jrp.add(buffer, step(t, t + 1))
        batch = jrp.transitions(buffer, index, n_step=2, gamma=1)
        assert batch.valid.tolist() == [False, True, True, True]
        assert batch.next_obs.tolist() == [0, t - 1, t, t + 1]


def test_an_index_stays_stale_after_2_to_the_32_adds():
    buffer = filled(path(0, 4), capacity=4)
    assert not jrp.transitions(with_generation(buffer, 1 + 2**30), stored(buffer)).valid.any()


def test_counts_carry_past_32_bits():
    buffer = filled(path(0, 2), capacity=2)
    nearly_full = jnp.full_like(buffer._counts.low, np.uint32(2**32 - 1))
    buffer = buffer.replace(_counts=buffer._counts.replace(low=nearly_full))
    for _ in range(1025):
        buffer = jrp.add(buffer, step(0, 1))
    stats = jrp.stats(buffer)
    assert float(stats.overwritten) == float(stats.breaks) == 2**32 + 1024


def test_frame_stacks_stay_correct_past_the_largest_step_number():
    buffer = filled(path(1, 4), capacity=4, frame_stack=jrp.FrameStack(3))
    buffer = buffer.replace(_episode_steps=jnp.array([MAX_STEP - 1], jnp.int32))
    for each in path(4, 9):
        buffer = jrp.add(buffer, each)
    batch = contents(buffer, n_step=2, gamma=1)
    assert batch.obs.tolist() == [[3, 4, 5], [4, 5, 6], [5, 6, 7], [6, 7, 8]]
    assert batch.next_obs[0].tolist() == [5, 6, 7]
    assert not (batch.terminated | batch.truncated).any()


def test_slot_arithmetic_does_not_overflow_at_the_largest_capacity():
    length = 2**31 - 2
    for slot in (0, 1, length - 1):
        for steps in (0, 1, length - 1, length):
            assert wrap_forward(jnp.int32(slot), steps, length) == (slot + steps) % length
            assert wrap_backward(jnp.int32(slot), steps, length) == (slot - steps) % length
