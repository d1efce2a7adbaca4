"""Tests that `skip=` gives the results of the same arrays with the skipped steps cut out."""

import contextlib

import jax
import numpy as np
import pytest

import jaxreplay as jrp
from tests.algorithms import reference_returns as reference
from tests.layouts import accelerator_code

GAMMA, LAM = 0.9, 0.7
CODE = [contextlib.nullcontext, pytest.param(accelerator_code, marks=pytest.mark.slow)]


def test_skipped_steps_in_a_worked_example():
    series = [0, 0, 0, 0, 0, 1], [1, 2, 50, 60, 3, 4], [2, 3, 0, 0, 4, 0], [0, 0, 0, 0, 0, 1]
    advantage, target = jrp.compute_gae(*series, gamma=1, lam=0.5, skip=[0, 0, 1, 1, 0, 0])
    assert advantage.tolist() == [1.375, 0.75, 0, 0, -0.5, -3]
    assert target.tolist() == [2.375, 2.75, 0, 0, 2.5, 1]


def estimates(reward, value, next_value, *flags, **options):
    options["gamma"] = GAMMA
    return (
        jrp.compute_gae(reward, value, next_value, *flags, lam=LAM, **options)[0],
        jrp.lambda_return(reward, next_value, *flags, lam=LAM, **options),
        jrp.discounted_return(reward, *flags, next_value=next_value, **options),
    )


def rollout_with_skips(time=12, envs=16):
    """Returns the series, the flags, `valid` and `skip`. The series are NaN at skipped steps."""
    *series, terminated, truncated = reference.random_rollout(0, (time, envs))
    valid, skip = np.random.default_rng(1).random((2, time, envs)) < [[[0.9]], [[0.4]]]
    skip[:, 0], skip[:, 1] = True, False
    return [np.where(skip, np.nan, x) for x in series], (terminated, truncated), valid, skip


def moved_to_earlier_steps(terminated, truncated, valid, kept):
    """Returns the flags of the kept steps. A skipped step's flags go to the kept step before it."""
    flags = []
    for *own, is_valid, is_kept in zip(terminated, truncated, valid, kept, strict=True):
        if is_kept:
            flags.append(own)
        elif flags and not any(flags[-1]):
            flags[-1] = own if is_valid else [False, any(own)]  # padding can only truncate
    return np.array(flags, bool).reshape(-1, 2).T


@pytest.mark.parametrize("code", CODE)
def test_a_flag_on_a_skipped_step_ends_the_episode(code):
    def returns(*flags, **options):
        return jrp.discounted_return(
            [1, 0, 10], *flags, gamma=1, skip=[0, 1, 0], **options
        ).tolist()

    with code():
        assert returns([0, 1, 0]) == returns([0, 1, 0], next_value=[5, 7, 0]) == [1, 0, 10]
        assert returns([0, 0, 0], [0, 1, 0], next_value=[5, 7, 0]) == [6, 0, 10]
        assert returns([0, 1, 0], next_value=[5, 7, 0], valid=[1, 0, 1]) == [6, 0, 10]
        assert returns([0, 1, 0], [1, 0, 0], next_value=[5, 7, 0]) == [6, 0, 10]


@pytest.mark.parametrize("code", CODE)
def test_skipping_equals_cutting_the_steps_out(code):
    series, flags, valid, skip = rollout_with_skips()
    with code():
        actual = np.stack(estimates(*series, *flags, valid=valid, skip=skip))
    expected = np.zeros(actual.shape)
    for env, kept in enumerate(~skip.T):
        own_flags = moved_to_earlier_steps(*(x[:, env] for x in (*flags, valid)), kept)
        reward, value, next_value, is_valid = (x[kept, env] for x in (*series, valid))
        rest = next_value, *own_flags, is_valid
        expected[:, kept, env] = (
            reference.gae(reward, value, *rest, GAMMA, LAM),
            reference.lambda_return(reward, *rest, GAMMA, LAM),
            reference.discounted(reward, *rest, GAMMA),
        )
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("code", CODE)
def test_a_skipped_step_has_no_discount_and_gets_no_gradient(code):
    series, flags, _, skip = rollout_with_skips()

    def total(series, discount=None):
        return sum(x.sum() for x in estimates(*series, *flags, discount=discount, skip=skip))

    with code():
        value, gradients = jax.value_and_grad(total)(series, np.where(skip, 0.0, 1.0))
        np.testing.assert_allclose(value, total(series), rtol=1e-5)
        assert jrp.discounted_return([], [], gamma=1, skip=[]).shape == (0,)
    for gradient in gradients:
        assert np.isfinite(gradient).all() and gradient[~skip].any() and not gradient[skip].any()


def test_agents_may_share_a_skip_mask_or_have_their_own():
    reward, terminated = np.ones((3, 1, 2)), np.zeros((3, 1))
    own = np.array([[0, 1], [1, 0], [0, 1]])[:, None]
    for skip, expected in (own, [[1.5, 0, 1], [0, 1, 0]]), (own[..., 0], [[1.5, 0, 1]] * 2):
        actual = jrp.discounted_return(reward, terminated, gamma=0.5, skip=skip)
        assert actual[:, 0].T.tolist() == expected
    with pytest.raises(ValueError, match="skip has shape"):
        jrp.discounted_return(reward, terminated, gamma=0.5, skip=[0, 1])
