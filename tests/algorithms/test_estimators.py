import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st
from jax.sharding import Mesh, PartitionSpec

import jaxreplay as jrp
from tests.algorithms import reference_returns as reference
from tests.helpers import contents, devices
from tests.versions import shard_map

FRACTIONS = st.sampled_from([0.0, 1.0]) | st.floats(0, 1)
SEEDS = st.integers(0, 1000)
ROLLOUT = reference.random_rollout(0, (12, 4))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def test_the_last_reward_of_an_episode_counts():
    zeros = np.zeros(4)
    advantage, target = jrp.compute_gae([1, 2, 4, 8], zeros, zeros, [0, 1, 0, 0], gamma=0.5, lam=1)
    assert advantage.tolist() == target.tolist() == [2, 2, 8, 8]
    assert jrp.discounted_return([1, 2, 4, 8], [0, 1, 0, 0], gamma=0.5).tolist() == [2, 2, 8, 8]


def test_a_truncated_step_bootstraps_from_its_next_value():
    series = [2, 1, 1], [1, 2, 10], [2, 6, 30], [0, 0, 0], [0, 1, 0]
    advantage, target = jrp.compute_gae(*series, gamma=0.5, lam=1)
    assert (advantage.tolist(), target.tolist()) == ([3, 2, 6], [4, 4, 16])


def test_invalid_steps_give_zero():
    zeros = np.zeros(3)
    options = {"gamma": 0.5, "lam": 1, "valid": [1, 1, 0]}
    assert jrp.compute_gae([1, 1, np.nan], zeros, zeros, zeros, **options)[0].tolist() == [
        1.5,
        1,
        0,
    ]


def test_nstep_return_matches_a_worked_example():
    target = jrp.nstep_return([1, 2, 4, 8], [10] * 4, [0, 1, 0, 0], n_step=3, gamma=0.5)
    assert target.tolist() == [2, 2, 10.5, 13]


def with_gaps(seed, time):
    """Returns a random rollout with invalid steps, and NaN in every input that must be ignored."""
    reward, value, next_value, *flags = reference.random_rollout(seed, (time, 4))
    rng = np.random.default_rng(seed + 1)
    valid, log_ratio = rng.random((time, 4)) < 0.85, rng.normal(size=(time, 4)) / 2
    log_ratio[rng.random((time, 4)) < 0.1] = -np.inf
    reward[~valid] = value[~valid] = log_ratio[~valid] = next_value[~valid | flags[0]] = np.nan
    return reward, value, next_value, log_ratio, flags, valid


@given(SEEDS, st.sampled_from([1, 12]), FRACTIONS, FRACTIONS)
def test_returns_match_their_definitions(seed, time, gamma, lam):
    reward, _, next_value, _, flags, valid = with_gaps(seed, time)
    for bootstrap, given_value in [(next_value, next_value), (np.zeros_like(reward), None)]:
        assert_close(
            jrp.discounted_return(reward, *flags, gamma=gamma, next_value=given_value, valid=valid),
            reference.by_column(
                reference.discounted, reward, bootstrap, *flags, valid, gamma=gamma
            ),
        )
    series, options = (reward, next_value, *flags), {"gamma": gamma, "lam": lam}
    expected = reference.by_column(reference.lambda_return, *series, valid, **options)
    assert_close(jrp.lambda_return(*series, valid=valid, **options), expected)


@given(SEEDS, FRACTIONS, FRACTIONS, st.sampled_from([1.0, 1.5, np.inf]), st.sampled_from([0, 1.2]))
def test_off_policy_targets_match_their_definitions(seed, gamma, lam, max_rho, max_c):
    *series, log_ratio, flags, valid = with_gaps(seed, 12)
    columns, options = (*series, np.exp(log_ratio), *flags, valid), {"gamma": gamma, "lam": lam}
    assert_close(
        jrp.retrace(*series, log_ratio, *flags, valid=valid, **options),
        reference.by_column(reference.retrace, *columns, **options),
    )
    options |= {"max_rho": max_rho, "max_c": max_c}
    assert_close(
        jrp.vtrace(*series, log_ratio, *flags, valid=valid, **options),
        reference.by_column(reference.vtrace, *columns, **options),
    )


@pytest.mark.parametrize("log_ratio", [0, 1000, np.inf])
def test_vtrace_with_clipped_ratios_is_gae(log_ratio):
    options, ratios = {"gamma": 0.9, "lam": 0.7}, np.full((12, 4), log_ratio)
    actual = jrp.vtrace(*ROLLOUT[:3], ratios, *ROLLOUT[3:], **options)
    assert_close(actual, jrp.compute_gae(*ROLLOUT, **options))


@given(SEEDS, st.sampled_from([1, 12]), FRACTIONS, FRACTIONS)
@pytest.mark.optimized
def test_gae_matches_the_definition(seed, time, gamma, lam):
    reward, value, next_value, _, flags, valid = with_gaps(seed, time)
    series, options = (reward, value, next_value, *flags), {"gamma": gamma, "lam": lam}
    advantage, target = jrp.compute_gae(*series, valid=valid, **options)
    expected = reference.by_column(reference.gae, *series, valid, **options)
    assert_close(advantage, expected)
    assert_close(target, np.where(valid, expected + value, 0))


@given(SEEDS, st.sampled_from([1, 2, 5, 100]), FRACTIONS)
def test_nstep_matches_the_definition(seed, n_step, gamma):
    reward, _, next_value, *flags = reference.random_rollout(seed, (12, 4))
    next_value[flags[0]] = np.nan
    series, options = (reward, next_value, *flags), {"n_step": n_step, "gamma": gamma}
    expected = reference.by_column(reference.nstep, *series, **options)
    assert_close(jrp.nstep_return(*series, **options), expected)


def test_nstep_agrees_with_the_buffer():
    reward, _, next_value, terminated, truncated = reference.random_rollout(1, (16,))
    t = np.arange(16)
    steps = jrp.Transition(t, t, reward, terminated, truncated, t + 1)
    buffer = jrp.extend(jrp.init(jax.tree.map(lambda x: x[0], steps), 16), steps)
    batch = contents(buffer, n_step=3, gamma=0.9)
    target = jrp.nstep_return(reward, next_value, terminated, truncated, n_step=3, gamma=0.9)
    assert_close(target, batch.reward + batch.discount * next_value[batch.next_obs - 1])


def estimate(reward, value, next_value, terminated, truncated, gamma=0.9):
    """Returns the results of every estimator on one rollout."""
    return (
        *jrp.compute_gae(reward, value, next_value, terminated, truncated, gamma=gamma, lam=gamma),
        jrp.nstep_return(reward, next_value, terminated, truncated, n_step=3, gamma=gamma),
        jrp.discounted_return(reward, terminated, truncated, gamma=gamma),
        jrp.lambda_return(reward, next_value, terminated, truncated, gamma=gamma, lam=gamma),
        jrp.retrace(reward, value, next_value, value, terminated, truncated, gamma=gamma),
        *jrp.vtrace(reward, value, next_value, value, terminated, truncated, gamma=gamma),
    )


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True)
    def test_results_are_the_same_with_and_without_jit(self):
        chex.assert_trees_all_close(self.variant(estimate)(*ROLLOUT), estimate(*ROLLOUT), atol=1e-5)


@pytest.mark.slow
def test_vmap_scan_and_shard_map_over_environments():
    columns, expected = [array.T for array in ROLLOUT], [each.T for each in estimate(*ROLLOUT)]
    assert_close(jax.vmap(estimate)(*columns), expected)
    assert_close(jax.lax.map(lambda column: estimate(*column), columns), expected)
    mesh, spec = Mesh(np.array(devices(2)), "envs"), PartitionSpec(None, "envs")
    sharded = jax.jit(shard_map(estimate, mesh=mesh, in_specs=spec, out_specs=spec))
    assert_close(sharded(*ROLLOUT), estimate(*ROLLOUT))


@pytest.mark.slow
def test_a_sweep_over_gamma():
    swept = jax.vmap(lambda gamma: estimate(*ROLLOUT, gamma))(jnp.array([0.5, 0.9]))
    assert_close([each[1] for each in swept], estimate(*ROLLOUT))


@pytest.mark.slow
def test_agents_may_share_their_environments_flags():
    reward, value, next_value, terminated, truncated = reference.random_rollout(0, (6, 3, 3))
    flags = terminated[..., 0], truncated[..., 0]
    shared = estimate(reward, value, next_value, *flags)
    alone = estimate(reward[..., 2], value[..., 2], next_value[..., 2], *flags)
    assert_close([each[..., 2] for each in shared], alone)


def test_a_nan_stays_in_its_episode():
    zeros = np.zeros(2)
    for result in estimate(np.array([1, np.nan]), zeros, zeros, zeros, [1, 0]):
        assert result[0] == 1


def test_discarded_nans_reach_no_gradient():
    def total(reward, value, next_value, gamma):
        options = {"gamma": gamma, "lam": gamma, "valid": [1, 1, 0]}
        return sum(jrp.compute_gae(reward, value, next_value, [0, 1, 0], **options)).sum()

    series = jnp.array([[1, 1, np.nan], [1, 1, np.nan], [1, np.nan, np.nan]])
    chex.assert_tree_all_finite(jax.grad(total, (0, 1, 2, 3))(*series, 0.9))


def test_sums_run_in_float32():
    ones, zeros = jnp.ones(1000, jnp.bfloat16), jnp.zeros(1000, jnp.bfloat16)
    advantage, _ = jrp.compute_gae(ones, zeros, zeros, zeros, gamma=1, lam=1)
    target = jrp.nstep_return(ones, zeros, zeros, n_step=999, gamma=1)
    assert (advantage.dtype, advantage[1], target[0]) == (jnp.float32, 999, 999)


def test_no_steps():
    assert all(each.shape == (0, 2) for each in estimate(*[np.zeros((0, 2))] * 5))


@pytest.mark.parametrize(
    ("position", "bad", "error", "message"),
    [
        (0, 1.0, ValueError, "time axis"),
        (1, np.zeros((13, 4)), ValueError, r"value has shape \(13, 4\).*\(12, 4\)"),
        (2, np.zeros((12, 4, 1)), ValueError, "next_value"),
        (2, None, TypeError, "next_value"),
        (3, np.zeros(12), ValueError, "terminated"),
        (4, False, ValueError, "truncated"),
        (5, 1.01, ValueError, "gamma"),
    ],
)
def test_estimators_raise_for_invalid_arguments(position, bad, error, message):
    arguments = [*ROLLOUT, 0.9]
    arguments[position] = bad
    with pytest.raises(error, match=message):
        estimate(*arguments)
