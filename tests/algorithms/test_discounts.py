"""Tests of per-step discounts and a traced `n_step` in the return estimators."""

import contextlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given

import jaxreplay as jrp
from tests.algorithms import reference_returns as reference
from tests.algorithms.test_estimators import ROLLOUT, SEEDS, assert_close, with_gaps
from tests.helpers import KEY
from tests.layouts import accelerator_code


def estimates(reward, value, next_value, log_ratio, flags, **options):
    """Returns the results of every estimator except `nstep_return` on one rollout."""
    return (
        *jrp.compute_gae(reward, value, next_value, *flags, lam=0.7, **options),
        jrp.discounted_return(reward, *flags, next_value=next_value, **options),
        jrp.lambda_return(reward, next_value, *flags, lam=0.7, **options),
        jrp.retrace(reward, value, next_value, log_ratio, *flags, lam=0.7, **options),
        *jrp.vtrace(reward, value, next_value, log_ratio, *flags, lam=0.7, **options),
    )


def by_definition(reward, value, next_value, log_ratio, flags, valid, factor):
    """Yields the expected results of `estimates` for each step t, given per-step discount factors.

    The reference estimators take only a constant gamma. So rewards and values are first multiplied
    by the product of the factors from step t on, and the estimators then run with a gamma of 1.
    """
    options = {"gamma": 1, "lam": 0.7}
    for t, scale in enumerate(np.triu(np.ones((len(reward),) * 2))):
        factors_from_t = np.where(scale[:, None] > 0, np.nan_to_num(factor), 1)
        after = factors_from_t.cumprod(0)
        before = np.concatenate([np.ones_like(after[:1]), after[:-1]])
        r, v, v_next, rest = reward * before, value * before, next_value * after, (*flags, valid)
        off_policy = r, v, v_next, np.exp(log_ratio), *rest
        advantage = reference.by_column(reference.gae, r, v, v_next, *rest, **options)
        results = (
            advantage,
            np.where(valid, advantage + v, 0),
            reference.by_column(reference.discounted, r, v_next, *rest, gamma=1),
            reference.by_column(reference.lambda_return, r, v_next, *rest, **options),
            reference.by_column(reference.retrace, *off_policy, **options),
            *reference.by_column(reference.vtrace, *off_policy, max_rho=1, max_c=1, **options),
        )
        yield [each[t] for each in results]


def random_discounts(seed, shape):
    return np.random.default_rng(seed).choice([1, 1, 0, -1, 0.5, 1.25], shape)


@pytest.mark.parametrize("code", [contextlib.nullcontext, accelerator_code])
@pytest.mark.quick_cases(0)
def test_the_estimators_match_their_definitions(code):
    with code():
        for seed in range(10):
            *series, valid = with_gaps(seed, 8)
            discount = np.where(valid, random_discounts(seed, valid.shape), np.nan)
            actual = estimates(*series, gamma=0.9, valid=valid, discount=discount)
            assert_close(np.stack(actual, 1), [*by_definition(*series, valid, 0.9 * discount)])


@given(SEEDS)
@pytest.mark.slow
def test_nstep_agrees_with_the_buffer(seed):
    reward, _, next_value, terminated, truncated = reference.random_rollout(seed, (16,))
    t, discount = np.arange(16), random_discounts(seed, 16)
    steps = jrp.Transition(t, t, reward, terminated, truncated, t + 1, discount=discount)
    buffer = jrp.extend(jrp.init(jax.tree.map(lambda x: x[0], steps), 16), steps)
    options = {"n_step": 1 + seed % 4, "max_n_step": 4, "gamma": 0.9}
    batch = jrp.transitions(buffer, jrp.peek(buffer).index, **options)
    actual = jrp.nstep_return(
        reward, next_value, terminated, truncated, discount=discount, **options
    )
    assert_close(actual, batch.target(next_value[batch.next_obs - 1]))


def game_of(moves, reward, discount):
    t = jnp.arange(moves)
    steps = jrp.Transition(t, t, reward, t == moves - 1, t < 0, t + 1, discount=discount)
    example = jax.tree.map(lambda x: x[0], steps)
    return jrp.extend(jrp.init(example, moves, differentiable=True), steps)


@pytest.mark.slow
@pytest.mark.parametrize("n_step", [10, 11, 722])
def test_long_returns_match_the_estimator_and_so_do_their_gradients(n_step):
    rng, t = np.random.default_rng(0), np.arange(800)
    reward, discount = rng.normal(size=800), np.where(t == 750, 0, rng.choice([-1.0, 1], 800))

    def from_buffer(discount):
        game = game_of(800, reward, discount)
        return jrp.transitions(game, jrp.peek(game).index, n_step=n_step, gamma=0.99).target(
            t * 0.0
        )

    def from_arrays(discount):
        return jrp.nstep_return(
            reward, t * 0.0, t == 799, n_step=n_step, gamma=0.99, discount=discount
        )

    np.testing.assert_allclose(from_buffer(discount), from_arrays(discount), atol=1e-3)
    ours, expected = (
        jax.grad(lambda x, f=f: f(x)[745])(discount) for f in (from_buffer, from_arrays)
    )
    np.testing.assert_allclose(ours[:750], expected[:750], atol=1e-3)
    assert np.isfinite(ours).all() and ours[745] != 0


def test_the_program_for_a_long_return_is_as_short_as_any():
    game = jax.eval_shape(lambda: game_of(800, jnp.zeros(800), -jnp.ones(800)))

    def lines(n_step):
        sample = jax.jit(lambda game: jrp.sample(game, KEY, 8, n_step=n_step, gamma=1.0))
        return sample.lower(game).as_text().count("\n")

    assert lines(722) < 1.3 * lines(3)


def test_per_step_discounts_match_worked_examples():
    options = {"gamma": 1, "discount": [0.5, 0.25, 0.5]}
    series = [1, 1, 1], [0, 0, 8], [0, 0, 0]
    assert jrp.lambda_return(*series, lam=1, **options).tolist() == [2.125, 2.25, 5]
    assert jrp.nstep_return(*series, n_step=3, **options).tolist() == [2.125, 2.25, 5]
    game = [0, 0, 1], [0, 0, np.nan], [0, 0, 1]
    for discount in (-1, [-1] * 3):
        assert jrp.nstep_return(*game, n_step=3, gamma=1, discount=discount).tolist() == [1, -1, 1]
        assert jrp.lambda_return(*game, lam=1, gamma=1, discount=discount).tolist() == [1, -1, 1]


def test_a_discount_of_zero_blocks_later_nans():
    reward, zeros, options = np.array([1, np.nan]), np.zeros(2), {"gamma": 1, "discount": [0, 1]}
    results = estimates(reward, zeros, zeros + np.nan, zeros, [zeros], **options)
    n_step_result = jrp.nstep_return(reward, zeros + np.nan, zeros, n_step=2, **options)
    assert [each[0] for each in (*results, n_step_result)] == [1] * 8


@pytest.mark.slow
def test_agents_may_share_their_environments_discounts():
    *series, terminated, _ = reference.random_rollout(0, (6, 3, 3))
    shared, flags = random_discounts(0, (6, 3)), [terminated[..., 0]]
    chex.assert_trees_all_equal(
        estimates(*series, series[0], flags, gamma=0.9, discount=shared),
        estimates(*series, series[0], flags, gamma=0.9, discount=np.stack([shared] * 3, -1)),
    )


def test_a_vmapped_n_step_gives_the_same_values_and_gradients_as_a_static_one():
    reward, _, next_value, *flags = ROLLOUT

    def total(reward, n_step, **options):
        return jrp.nstep_return(
            reward, next_value, *flags, n_step=n_step, gamma=0.9, **options
        ).sum()

    both = jax.value_and_grad(total)
    swept = jax.vmap(lambda n: both(reward, n, max_n_step=3))(jnp.array([0, 2, 9]))
    for k, n_step in enumerate([1, 2, 3]):
        chex.assert_trees_all_close([x[k] for x in swept], [*both(reward, n_step)], rtol=1e-5)


@pytest.mark.parametrize("shape", [(12,), (4,), (12, 4, 1), (12, 1)])
def test_a_discount_of_the_wrong_shape_raises_instead_of_broadcasting(shape):
    with pytest.raises(ValueError, match=r"discount has shape .* reward's \(12, 4\)"):
        jrp.compute_gae(*ROLLOUT, gamma=0.9, lam=1, discount=np.ones(shape))
