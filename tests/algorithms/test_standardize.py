import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import jaxreplay as jrp
from tests.helpers import devices
from tests.versions import shard_map

RNG = np.random.default_rng(0)
VALUES, VALID = RNG.normal(size=(6, 4)).astype(np.float32), RNG.random((6, 4)) < 0.7


def test_invalid_entries_are_ignored_and_become_zero():
    zeros, valid = np.zeros(3), [1, 1, 0]
    advantage, _ = jrp.compute_gae(
        [1, 1, np.nan], zeros, zeros, zeros, gamma=0.5, lam=1, valid=valid
    )
    assert jrp.standardize(advantage.at[2].set(np.nan), valid).tolist() == [1, -1, 0]


@pytest.mark.parametrize("epsilon", [0, 1e-8])
@pytest.mark.parametrize(
    ("values", "valid"),
    [(3, None), ([3], None), ([0.1] * 7, None), ([np.nan, 2], [0, 0]), ([], None)],
)
def test_zero_variance_gives_zeros_and_a_finite_gradient(values, valid, epsilon):
    assert not jrp.standardize(values, valid, epsilon=epsilon).any()
    gradient = jax.grad(lambda x: jrp.standardize(x, valid).sum())(jnp.array(values, float))
    chex.assert_tree_all_finite(gradient)


@pytest.mark.parametrize("mean", [0, 1e6])
def test_standardize_matches_float64_even_with_a_large_mean(mean):
    values = VALUES + np.float32(mean)
    used = values[VALID].astype(float)
    expected = np.where(VALID, (values.astype(float) - used.mean()) / used.std(), 0)
    np.testing.assert_allclose(jrp.standardize(values, VALID), expected, atol=1e-5)


def test_axis_name_computes_the_statistics_over_the_whole_mapped_axis():
    def across(values, valid):
        return jrp.standardize(values, valid, axis_name="envs")

    valid = VALID & (np.arange(6) > 2)[:, None]  # One device gets no valid rows.
    mesh, spec = Mesh(np.array(devices(2)), "envs"), PartitionSpec("envs")
    for mapped in (
        jax.vmap(across, axis_name="envs"),
        jax.jit(shard_map(across, mesh=mesh, in_specs=spec, out_specs=spec)),
    ):
        np.testing.assert_allclose(mapped(VALUES, valid), jrp.standardize(VALUES, valid), atol=1e-6)


def test_a_mask_of_the_wrong_shape_raises():
    with pytest.raises(ValueError, match=r"valid has shape \(6,\)"):
        jrp.standardize(VALUES, VALID[:, 0])
