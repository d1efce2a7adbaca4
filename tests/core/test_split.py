import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st

import jaxreplay as jrp
from tests.helpers import KEY, PLAIN, assert_frequencies, counting_ring, epoch, filled, path

SHARES = st.sampled_from([0, 1e-5, 0.1, 0.5, 0.9, 1]) | st.floats(0, 1)


def items_on_side(ring, side):
    """Returns all items of `ring` that are on one side of a split."""
    return epoch(ring, KEY, (1, 2**15 if ring.capacity > 1000 else 128), split=side)[0]


@given(SHARES, st.integers(0, 100), st.sampled_from([1, 2**32 - 2]))
@pytest.mark.slow
def test_the_sides_have_the_right_sizes_and_no_item_changes_sides(share, seed, generation):
    train, validation = jrp.validation_split(jax.random.key(seed), share)
    ring, rng, sides = jrp.init_ring(0, 3 * 30, num_envs=3), np.random.default_rng(seed), {}
    ring = ring.replace(_streams=ring._streams.replace(lap=jnp.full(3, np.uint32(generation))))
    for names in np.arange(8 * 13 * 3).reshape(8, 13, 3):
        ring = jrp.extend(ring, names, mask=rng.random((13, 3)) < [1, 0.7, 0.1])
        stored = jax.device_get(jrp.peek(ring))
        trained, held_out = items_on_side(ring, train), items_on_side(ring, validation)
        assert sorted(trained + held_out) == sorted(stored.data[stored.valid])
        per_env = np.bincount(np.array(held_out, int) % 3, minlength=3)
        assert (np.abs(per_env - share * stored.valid.sum(0)) <= 2).all()
        for name in trained + held_out:
            assert sides.setdefault(name, name in held_out) == (name in held_out)


@pytest.mark.parametrize("share", [0.3, 0.77])
@pytest.mark.slow
def test_a_split_stays_exact_with_more_than_65536_items_in_an_environment(share):
    train, validation = jrp.validation_split(KEY, share)
    ring = counting_ring(150_000)
    held_out = items_on_side(ring, validation)
    assert sorted(items_on_side(ring, train) + held_out) == list(range(150_000))
    assert abs(len(held_out) - 150_000 * share) < 4
    later = items_on_side(jrp.extend(ring, 150_000 + np.arange(150_000)[:70_000]), validation)
    assert {x for x in later if x < 150_000} == {x for x in held_out if x >= 70_000}


@pytest.mark.slow
def test_every_item_is_equally_likely_to_be_on_the_validation_side():
    ring = counting_ring(12)

    def held_out(key):
        chosen = jrp.draw_epoch(ring, KEY, 0, 12, split=jrp.validation_split(key, 0.4)[1])
        return jrp.items(ring, chosen)

    seen = jax.device_get(jax.vmap(held_out)(jax.random.split(KEY, 20_000)))
    np.testing.assert_allclose(np.bincount(seen.data[seen.valid]) / 20_000, 0.4, atol=0.017)


@pytest.mark.parametrize("per_env", [False, True])
@pytest.mark.slow
def test_draws_are_uniform_within_a_side(per_env):
    ring = jrp.extend(
        jrp.init_ring(0, 40, num_envs=2, priority=PLAIN), np.arange(60).reshape(-1, 2)
    )
    for side in jrp.validation_split(KEY, 0.25):
        probability = np.isin(np.arange(60), items_on_side(ring, side)).reshape(-1, 2)
        probability = (
            probability / (2 * probability.sum(0) if per_env else probability.sum())
        ).ravel()
        drawn = jrp.sample(ring, KEY, 10_000, split=side, uniform=True, per_env=per_env)
        assert_frequencies(np.bincount(drawn.data, minlength=60), probability)
        np.testing.assert_allclose(drawn.probability, probability[drawn.data], rtol=1e-6)


@pytest.mark.parametrize("cross_episodes", [False, True])
@pytest.mark.quick_cases(0)
def test_a_split_divides_the_allowed_starts_between_its_sides(cross_episodes):
    buffer = filled(path(0, 12), 8, starts=jrp.Starts(3, cross_episodes=cross_episodes))
    train, validation = (
        set(jrp.sample(buffer, KEY, 128, split=side).obs.tolist())
        for side in jrp.validation_split(KEY, 0.5)
    )
    assert sorted([*train, *validation]) == list(range(4, 10))


def test_a_share_above_one_or_a_prioritized_draw_from_a_split_raises():
    with pytest.raises(ValueError, match="share must be between 0 and 1"):
        jrp.validation_split(KEY, 10)
    with pytest.raises(ValueError, match="uniform=True"):
        jrp.draw(counting_ring(4, priority=PLAIN), KEY, 2, split=jrp.validation_split(KEY, 0.5)[0])


def hundred_steps(**options):
    """Returns a buffer with 20 episodes of 5 steps, whose observations count from 0."""
    t = np.arange(100)
    steps = jrp.Transition(t, t, t, t % 5 == 4, t < 0, t + 1)
    return jrp.extend(jrp.init(jrp.Transition(0, 0, 0.0, False, False, 0), 100, **options), steps)


@pytest.mark.parametrize(
    ("starts", "read"),
    [
        (None, {"n_step": 3, "gamma": 0.5}),
        (None, {"max_n_step": 2, "gamma": 0.5}),
        (None, {"length": 5}),
        (None, {"length": 1, "burn_in": 1}),
        (jrp.Starts(2, period=2), {"length": 2}),
        (jrp.Starts(3, period=2, cross_episodes=True), {"length": 3}),
        (jrp.Starts(3, burn_in=2, period=5, cross_episodes=True), {"length": 5, "burn_in": 0}),
        (jrp.Starts(3, burn_in=2, period=5, cross_episodes=True), {"length": 2, "burn_in": 3}),
        (jrp.Starts(3, burn_in=2, period=5, cross_episodes=True), {"n_step": 5, "gamma": 0.5}),
        (jrp.Starts(episodes=True), {"length": 6, "cross_episodes": True}),
    ],
)
def test_a_read_that_could_cross_the_split_raises(starts, read):
    buffer, (train, _) = hundred_steps(starts=starts), jrp.validation_split(KEY, 0.25)
    sample = jrp.sample_sequences if "length" in read else jrp.sample
    with pytest.raises(ValueError, match=r"other side of the split.*Starts"):
        sample(buffer, KEY, 8, split=train, **read)


@pytest.mark.parametrize(
    "starts", [jrp.Starts(episodes=True), jrp.Starts(5, period=5, cross_episodes=True)]
)
def test_sequences_that_cannot_overlap_stay_on_their_side(starts):
    buffer = hundred_steps(starts=starts)
    train, held_out = (
        set(np.ravel(jrp.sample_sequences(buffer, KEY, 512, 5, split=side).obs).tolist())
        for side in jrp.validation_split(KEY, 0.25)
    )
    assert held_out and not train & held_out
    assert train | held_out == set(range(100))


@pytest.mark.parametrize(
    "starts", [None, jrp.Starts(episodes=True), jrp.Starts(2, period=2, cross_episodes=True)]
)
@pytest.mark.quick_cases(0, 1)
def test_a_transition_keeps_its_side_through_changes_of_capacity(starts):
    def add_steps(buffer, first):
        t = first + np.arange(130)[:, None] + np.array([0, 1000])
        return jrp.extend(buffer, jrp.Transition(t, t, t, t % 3 == 2, t < 0, t + 1))

    def held_out(buffer):
        batch = jrp.sample(buffer, KEY, 4096, split=jrp.validation_split(KEY, 0.25)[1])
        return set(batch.obs.tolist())

    example = jrp.Transition(0, 0, 0.0, False, False, 0)
    buffer = add_steps(jrp.init(example, 200, num_envs=2, starts=starts), 0)
    large = jrp.init(example, 200, num_envs=2, starts=starts)
    large = add_steps(jrp.resize(large, capacity=2000), 0)
    for number, capacity in enumerate([400, 74, 200], 1):
        buffer = jrp.resize(buffer, capacity=capacity)
        drawable = set(jrp.sample(buffer, KEY, 4096).obs.tolist())
        assert held_out(buffer) == held_out(large) & drawable != set()
        buffer, large = (add_steps(each, 130 * number) for each in (buffer, large))
