import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from tests.helpers import KEY, PLAIN, filled, path, pick, step, stored, with_priorities
from tests.scripts import stack


def assert_probabilities(buffer, expected):
    """Asserts that the transition with `obs` i has a probability proportional to `expected[i]`."""
    batch, found = jrp.sample(buffer, KEY, 512), np.zeros(len(expected))
    assert batch.valid.all()
    found[np.asarray(batch.obs)] = batch.probability
    np.testing.assert_allclose(found, np.divide(expected, np.sum(expected)), rtol=1e-5)


def update(buffer, items, priorities):
    return jrp.update_priorities(buffer, pick(stored(buffer), items), priorities)


@pytest.mark.slow
@pytest.mark.optimized
def test_a_huge_priority_leaves_no_rounding_error_once_it_is_replaced():
    buffer = with_priorities([1, 1, 1, 0], capacity=1000)
    assert_probabilities(update(update(buffer, 0, 1e8), 0, 1), [1, 1, 1, 0])


def test_new_transitions_get_the_largest_priority_so_far():
    buffer = filled(path(0, 2), priority=PLAIN)
    assert_probabilities(buffer, [1, 1])
    buffer = update(update(buffer, 0, -2.5), 0, 0.5)
    buffer = jrp.add(jrp.add(buffer, step(2, 3)), step(3, 4), priority=4)
    assert_probabilities(jrp.add(buffer, step(4, 5)), [0.5, 1, 2.5, 4, 4])


def test_clear_resets_the_default_priority():
    buffer = jrp.clear(with_priorities([5, 7], capacity=8))
    assert_probabilities(jrp.add(jrp.add(buffer, step(2, 3)), step(3, 4), priority=3), [0, 0, 1, 3])


def test_an_update_for_an_overwritten_transition_is_dropped():
    buffer = filled(path(0, 2), capacity=2, priority=PLAIN)
    first = pick(stored(buffer), 0)
    buffer = jrp.add(buffer, step(2, 3))
    for priority in (0.01, 1e6, np.nan):
        chex.assert_trees_all_equal(jrp.update_priorities(buffer, first, priority), buffer)


@pytest.mark.parametrize(
    ("priorities", "expected"),
    [([5, 2, 3], [5, 1, 2]), ([3, 2, -5], [5, 1, 2]), ([0.5, 2, np.nan], [0.5, 1, 2])],
)
def test_a_duplicate_index_gets_its_largest_priority(priorities, expected):
    assert_probabilities(update(with_priorities([1, 1, 1]), [0, 2, 0], priorities), expected)


def test_nan_and_infinite_priorities_are_rejected_and_counted():
    buffer = update(with_priorities([1, 2, 3], capacity=8), [0, 1, 2], [np.nan, np.inf, -np.inf])
    assert jrp.stats(buffer).refused == 3
    buffer = jrp.add(buffer, step(3, 4), priority=np.nan)
    buffer = jrp.add(buffer, step(4, 5), priority=np.inf, mask=False)
    assert jrp.stats(buffer).refused == 4
    assert_probabilities(buffer, [1, 2, 3, 3])


@pytest.mark.parametrize("alpha", [1, 3])
@pytest.mark.parametrize("huge", [np.float32(3e38), 1e300])
@pytest.mark.slow
def test_huge_priorities_cannot_overflow(huge, alpha):
    buffer = with_priorities([huge] * 50 + [1e-8], jrp.Prioritized(alpha, 0))
    assert jrp.stats(buffer).refused == 0
    assert_probabilities(buffer, [1] * 50 + [0])
    chex.assert_tree_all_finite(jrp.draw(buffer, KEY, 64, normalize=False))


@pytest.mark.slow
def test_a_long_run_of_decaying_priorities_does_not_drift():
    size, steps = 3000, 4000
    rng = np.random.default_rng(0)
    buffer = with_priorities(np.full(size, 1e12), num_envs=3)
    everything = jrp.sample(buffer, KEY, size)  # with equal priorities, each is drawn once
    assert len(set(everything.obs.tolist())) == size
    rows = np.stack([rng.choice(size, 64, replace=False) for _ in range(steps)])
    priorities = np.logspace(12, -8, steps)[:, None] * rng.uniform(1, 2, (steps, 64))

    def update_some(buffer, x):
        return jrp.update_priorities(buffer, *x), None

    buffer, _ = jax.lax.scan(update_some, buffer, (pick(everything.index, rows), priorities))
    exact = np.full(size, 1e12)
    for items, values in zip(np.asarray(everything.obs)[rows], priorities, strict=True):
        exact[items] = values
    assert exact.max() < 1e-4
    batch = jrp.sample(buffer, KEY, 50_000)
    np.testing.assert_allclose(batch.probability, (exact / exact.sum())[batch.obs], rtol=2e-6)
    assert np.abs(np.bincount(batch.obs, minlength=size) - 50_000 * exact / exact.sum()).max() < 2


def test_alpha_epsilon_and_floor_can_be_vmapped():
    def probabilities(alpha, epsilon, floor):
        buffer = jrp.init(step(0, 0), 2, priority=jrp.Prioritized(alpha, epsilon, floor))
        buffer = jrp.extend(buffer, stack(path(0, 2)), priority=[0, 8])
        return jrp.draw(buffer, KEY, 100).probability.max()

    options = jnp.array([[0, 0, 0], [0.5, 1, 0], [1, 0, 2], [np.nan, 0, 0]]).T
    np.testing.assert_allclose(
        jax.jit(jax.vmap(probabilities))(*options), [0.5, 0.75, 0.8, 0], rtol=1e-6
    )


def test_priorities_may_be_set_inside_a_loss():
    buffer = with_priorities([1, 2])

    def loss(scale):
        batch = jrp.sample(buffer, KEY, 3)
        updated = jrp.update_priorities(buffer, batch.index, scale * batch.weight)
        return scale * jrp.draw(updated, KEY, 3).weight.max()

    assert jax.grad(loss)(2.0) == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda b: update(filled(path(0, 2)), 0, 1), ValueError, "no priorities"),
        (lambda b: jrp.add(filled(path(0, 2)), step(0, 1), priority=1), ValueError, "Prioritized"),
        (lambda b: update(b, [0, 1], 1.0), ValueError, r"priority has shape \(\).*\(2,\)"),
        (lambda b: update(b, [0, 1], np.ones((2, 1))), ValueError, "priority has shape"),
        (lambda b: update(b, 0, 1j), TypeError, "priority"),
        (lambda b: jrp.update_priorities(b, np.arange(2), np.ones(2)), TypeError, "Index"),
        (lambda b: jrp.extend(b, stack(path(0, 2)), priority=1), ValueError, "priority has shape"),
        (lambda b: jrp.init(step(0, 0), 4, priority=True), TypeError, "Prioritized"),
        (lambda b: jrp.init(step(0, 0), 4, priority=jrp.Prioritized(-1)), ValueError, "alpha"),
        (lambda b: with_priorities([1], jrp.Prioritized(floor=np.inf)), ValueError, "floor"),
        (
            lambda b: jrp.init(step(0, 0), 2**31 - 99, min_episode_length=2**30, priority=PLAIN),
            ValueError,
            "priority tree",
        ),
    ],
)
def test_bad_input_raises(call, error, message):
    with pytest.raises(error, match=message):
        call(with_priorities([1, 1]))
