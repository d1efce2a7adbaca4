"""Tests the cumulative operations on booleans against NumPy, around the edges of 32-bit words."""

import contextlib

import jax
import numpy as np
import pytest

from jaxreplay.xla.cumulative import count_true, last_true
from tests.layouts import accelerator_code


@pytest.mark.parametrize(
    ("time", "code"),
    [(time, contextlib.nullcontext) for time in (2, 32, 33, 130)]
    + [pytest.param(33, accelerator_code, marks=pytest.mark.slow)],
)
def test_counts_and_last_steps_match_numpy(time, code):
    flags = np.random.default_rng(0).random((time, 5)) < [0, 0.02, 0.5, 1, 0]
    flags[min(31, time - 1), -1] = True  # only the highest bit of a word
    otherwise = -np.arange(5, dtype=np.int32)[None]
    with code():
        count, last = jax.jit(lambda x: (count_true(x), last_true(x, otherwise)))(flags)
    np.testing.assert_array_equal(count, flags.cumsum(0))
    steps = np.where(flags, np.arange(time)[:, None], otherwise)
    np.testing.assert_array_equal(last, np.maximum.accumulate(steps))
