"""Tests of per-step discounts, a traced `n_step`, and `Batch.target`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from tests.core.test_against_model import assert_rows_match
from tests.helpers import KEY, contents, counting_ring, filled, path, step
from tests.scripts import IN_THE_LOG, Setup, recorded

SETUP = Setup(16, 2, min_episode_length=4, reward_shape=(2,), discount_shape=(2,))


def discounted(rewards, discounts):
    pairs = enumerate(zip(rewards, discounts, strict=True))
    return [step(t, t + 1, reward, discount=discount) for t, (reward, discount) in pairs]


@pytest.fixture(scope="module")
def buffer_and_model():
    """Returns a buffer filled with 30 random steps, and the reference model of its contents."""
    steps, mask, model = recorded(SETUP, 0, steps=30)
    return jrp.extend(SETUP.buffer(), steps, mask=mask), model


@pytest.mark.parametrize("after_death", [1, np.nan])
def test_a_discount_of_zero_ignores_the_later_rewards_of_that_agent_only(after_death):
    steps = discounted([[1, 1], *[[1, after_death]] * 2], [[True, False], [1, 1], [1, 1]])
    batch = contents(filled(steps), n_step=3, gamma=0.5)
    assert (batch.reward[0].tolist(), batch.discount[0].tolist()) == ([1.75, 1], [0.125, 0])
    assert (batch.steps[0], batch.terminated[0]) == (3, False)


def test_a_discount_of_minus_one_alternates_the_sign_of_the_target():
    *moves, last = discounted([0, 0, 1], [-1] * 3)
    batch = contents(filled([*moves, last.replace(terminated=True)]), n_step=3, gamma=1)
    assert batch.target([np.nan] * 3).tolist() == [1, -1, 1]


def test_every_view_gives_the_discount_as_added():
    buffer = filled(discounted([1, 1, 1], [0.5, 0.25, 0.5]), capacity=4)
    stored = jrp.peek(buffer)
    assert stored.data.discount.tolist() == [0.5, 0.25, 0.5, 0]
    window = jrp.sequences(buffer, stored.index[0], 4)
    assert window.discount.tolist() == [0.5, 0.25, 0.5, 0]
    options = {"next_value": [0, 0, 8, 0], "valid": window.valid, "discount": window.discount}
    returns = jrp.discounted_return(window.reward, window.terminated, gamma=1, **options)
    assert returns.tolist() == [2.125, 2.25, 5, 0]
    batch = jrp.transitions(buffer, stored.index, n_step=3, gamma=1)
    assert batch.target(np.full(4, 8)).tolist() == [2.125, 2.25, 5, 0]
    assert jrp.sequences(filled(path(0, 1)), stored.index[0], 4).discount is None


@pytest.mark.slow
def test_buffers_with_and_without_discounts_can_be_sampled_together():
    buffers = filled(path(0, 1)), filled(discounted([0], [-1]))
    batch, source = jrp.sample_mixed(buffers, KEY, 8, n_step=2, max_n_step=3, gamma=0.5)
    np.testing.assert_array_equal(batch.discount, np.where(source == 0, 0.5, -0.5))


def test_a_discount_must_be_finite():
    first, second = discounted([0, 0], [1, np.nan])
    buffer = filled([first])
    with pytest.raises(ValueError, match=r"transition\.discount must be finite, got nan"):
        jrp.add(buffer, second)
    assert jrp.size(jrp.add(buffer, second, mask=False)) == 1
    buffer = jax.jit(jrp.add)(buffer, second)
    assert (jrp.size(buffer), jrp.stats(buffer).refused) == (1, 1)
    assert contents(buffer).truncated.all()


def test_a_discount_that_does_not_match_the_example_raises():
    plain, with_discount = step(0, 1), step(0, 1, discount=1)
    with pytest.raises(ValueError, match=r"Not in the example: transition\.discount"):
        jrp.add(jrp.init(plain, 4), with_discount)
    with pytest.raises(ValueError, match=r"Missing: transition\.discount"):
        jrp.add(jrp.init(with_discount, 4), plain)
    with pytest.raises(ValueError, match=r"transition\.discount has shape \(2,\)"):
        jrp.add(jrp.init(with_discount, 4), with_discount.replace(discount=[1, 1]))
    with pytest.raises(ValueError, match=r"example\.discount has shape \(3,\).*\(2,\)"):
        jrp.init(step(0, 1, [0, 0], discount=[1, 1, 1]), 4)


@pytest.mark.slow
def test_a_traced_n_step_matches_the_reference_model(buffer_and_model):
    buffer, model = buffer_and_model

    def read(n_step):
        return jrp.sample(buffer, KEY, 64, n_step=n_step, max_n_step=4, gamma=0.5)

    given = jnp.array([-(2**31), 0, 1, 2, 3, 4, 99])
    for swept in (jax.vmap(read)(given), jax.lax.map(read, given)):
        for k, n_step in enumerate([1, 1, 1, 2, 3, 4, 4]):
            assert_rows_match(jax.tree.map(lambda x, k=k: x[k], swept), model, n_step, 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("n_step", [1, 2])
def test_hindsight_takes_a_traced_n_step_and_discounts(buffer_and_model, n_step):
    buffer, model = buffer_and_model
    chosen = jrp.draw(buffer, KEY, 64)

    def read(n_step, **options):
        return jrp.relabel(buffer, KEY, chosen, IN_THE_LOG, n_step=n_step, gamma=0.5, **options)

    chex.assert_trees_all_equal(jax.jit(lambda n: read(n, max_n_step=3))(n_step), read(n_step))
    assert_rows_match(read(n_step, max_n_step=3, share=0), model, n_step, 0.5)


def test_changing_n_step_and_gamma_does_not_recompile_with_max_n_step(buffer_and_model, caplog):
    jrp.sample(buffer_and_model[0], KEY, 4, n_step=3, max_n_step=3, gamma=0.9)
    with jax.log_compiles():
        jrp.sample(buffer_and_model[0], KEY, 4, n_step=2, max_n_step=3, gamma=0.8)
    assert not caplog.records


def test_invalid_n_step_options_raise(buffer_and_model):
    def read(n_step, buffer=buffer_and_model[0], **options):
        return jrp.sample(buffer, KEY, 4, n_step=n_step, **options)

    with pytest.raises(TypeError, match="give its largest value as max_n_step"):
        jax.jit(lambda n: read(n, gamma=0.5))(2)
    with pytest.raises(TypeError, match="n_step must be one integer"):
        jax.jit(lambda n: read(n, max_n_step=3, gamma=0.5))(2.0)
    with pytest.raises(ValueError, match="n_step is 4, but max_n_step is 3"):
        read(4, max_n_step=3, gamma=0.5)
    with pytest.raises(ValueError, match="max_n_step=3 needs gamma"):
        read(1, max_n_step=3)
    with pytest.raises(ValueError, match="A ring has no rewards"):
        read(1, counting_ring(3), max_n_step=1)


def test_target_ignores_the_next_value_of_a_terminated_step():
    batch = contents(filled([step(0, 1, 1.0), step(1, 2, 2.0, terminated=True)]), gamma=0.5)
    value = jnp.array([4, np.nan])
    assert batch.target(value).tolist() == [3, 2]
    assert batch.target(value.astype(jnp.bfloat16)).dtype == jnp.float32
    assert jax.grad(lambda value: batch.target(value).sum())(value).tolist() == [0.5, 0]
    assert jax.vmap(batch.target)(jnp.stack([value, 2 * value])).tolist() == [[3, 2], [5, 2]]


def test_target_raises_for_a_wrong_shape_or_a_batch_read_without_gamma():
    buffer = filled(path(0, 2))
    for value in (np.zeros((256, 1)), np.zeros((2, 256)), 0.0):
        with pytest.raises(ValueError, match=r"next_value has shape .* reward's \(256,\)"):
            jrp.sample(buffer, KEY, 256, gamma=0.5).target(value)
    with pytest.raises(ValueError, match="pass gamma"):
        jrp.sample(buffer, KEY, 256).target(np.zeros(256))


def test_gamma_has_a_gradient_at_zero():
    buffer = filled([step(0, 1, 1.0), step(1, 2, 3.0)])
    first = jrp.peek(buffer).index[0]

    def target(gamma):
        return jrp.transitions(buffer, first, n_step=2, gamma=gamma).target(5.0)

    assert jax.grad(target)(0.0) == 3
