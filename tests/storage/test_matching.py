"""A step whose `obs` differs from the previous `next_obs` is counted as an unflagged reset."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from tests.helpers import contents, filled, step


def ulps_above(value, count, dtype=np.float32):
    """Returns the float that is `count` representable values above `value`."""
    value = dtype(value)
    for _ in range(count):
        value = np.nextafter(value, dtype(np.inf))
    return value


@pytest.mark.parametrize(
    ("earlier", "later", "breaks"),
    [
        (np.float32(1), ulps_above(1, 4), 0),
        (np.float32(1), ulps_above(1, 5), 1),
        (ulps_above(-3, 4), np.float32(-3), 0),
        (ulps_above(-3, 5), np.float32(-3), 1),
        (np.float32(0.0), np.float32(-0.0), 0),
        (-ulps_above(0, 2), ulps_above(0, 2), 0),
        (-ulps_above(0, 2), ulps_above(0, 3), 1),
        (np.float32(1), np.float32(-1), 1),
        (np.float32(2), np.float32(-2), 1),
        (np.float32(0), np.float32(1e-30), 1),
        (np.float32("nan"), -np.float32("nan"), 0),
        (np.float32("nan"), np.float32(1), 1),
        (np.float32("inf"), np.float32("inf"), 0),
        (np.float32("inf"), np.finfo(np.float32).max, 1),
        (np.float16(1), ulps_above(1, 1, np.float16), 1),
        (np.float16("nan"), np.float16("nan"), 0),
        (jnp.bfloat16(1), jnp.bfloat16(1 + 2**-7), 1),
        (jnp.float8_e4m3fn(1), jnp.float8_e4m3fn(1), 0),
        (np.int32(2**30), np.int32(2**30 + 1), 1),
        (np.complex64(1j), np.complex64(2j), 1),
    ],
)
@pytest.mark.optimized
def test_observations_match_only_within_the_rounding_tolerance(earlier, later, breaks):
    assert jrp.stats(filled([step(earlier, earlier), step(later, later)])).breaks == breaks


def test_next_obs_is_stored_when_the_following_obs_differs_by_rounding():
    batch = contents(filled([step(0.0, 1.0), step(ulps_above(1, 2), 2.0)]))
    assert batch.next_obs[0] == batch.obs[1] == 1


def test_one_differing_element_counts_as_an_unflagged_reset():
    first = {"a": np.zeros(3), "b": np.zeros((4, 4), np.uint8)}
    second = {"a": np.zeros(3), "b": np.eye(4, k=3, dtype=np.uint8)}
    assert jrp.stats(filled([step(first, first), step(second, second)])).breaks == 1


def test_many_small_leaves_are_compared_as_one_array():
    def obs(changed=None):
        dtypes = [np.float32] * 10 + [np.int8] * 10 + [bool]
        return [np.full((2,) * (k % 3), k == changed, dtype) for k, dtype in enumerate(dtypes)]

    start = filled([step(obs(), obs())])
    assert jrp.stats(jrp.add(start, step(obs(), obs()))).breaks == 0
    for changed in range(len(obs())):
        assert jrp.stats(jrp.add(start, step(obs(changed), obs()))).breaks == 1
    program = str(jax.make_jaxpr(jrp.add)(start, step(obs(), obs())))
    # The sign is removed once from `obs` and once from the previous `next_obs`, however many leaves
    # they have.
    assert len(re.findall(rf"= and \w+ {2**31 - 1}\b", program)) == 2
