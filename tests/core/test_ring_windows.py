"""Tests of `Starts` and `sequences` on a ring, compared with a model made of Python lists."""

import chex
import flax.serialization
import jax
import numpy as np
import pytest
from hypothesis import given, strategies as st

import jaxreplay as jrp
from tests.helpers import KEY, PLAIN, counting_ring, over
from tests.layouts import laid_out_for
from tests.versions import needs_shards

OPERATIONS = st.lists(
    st.sampled_from(["add", "extend", "push", "pop"] * 3 + ["update"] * 2 + ["clear"]), max_size=25
)
ENVS, LONG = 2, 11


class EnvModel:
    """A reference model of one environment's items.

    Each item is a unique integer, which is also the priority that the item is added with.
    """

    def __init__(self, capacity_per_env):
        self.capacity_per_env, self.items, self.added = capacity_per_env, [], 0

    def add(self, name):
        self.items, self.added = [*self.items, name][-self.capacity_per_env :], self.added + 1

    def windows(self, starts):
        removed, last = self.added - len(self.items), len(self.items) - starts.length
        return [
            tuple(self.items[rank - starts.burn_in : rank + starts.length])
            for rank in range(starts.burn_in, last + 1)
            if (removed + rank) % starts.period == 0
        ]


@pytest.mark.parametrize(
    ("capacity_per_env", "starts", "priority"),
    [
        (7, jrp.Starts(2, burn_in=1, period=2), PLAIN),
        (3, jrp.Starts(3), None),
        (12, jrp.Starts(2, period=5), PLAIN),
    ],
    ids=str,
)
@given(operations=OPERATIONS, seed=st.integers(0, 100))
@pytest.mark.slow
@pytest.mark.gate_cases(0)
def test_exactly_the_full_windows_are_drawn(capacity_per_env, starts, priority, operations, seed):
    ring = jrp.init_ring(
        {"name": 0}, capacity_per_env * ENVS, num_envs=ENVS, starts=starts, priority=priority
    )
    models, rng, scaled_priority = (
        [EnvModel(capacity_per_env) for _ in range(ENVS)],
        np.random.default_rng(seed),
        {},
    )

    @jax.jit
    def read(ring):
        return jrp.sequences(ring, jrp.draw(ring, KEY, 2048), starts.length, burn_in=starts.burn_in)

    for t, operation in enumerate(operations):
        count = {"add": 1, "extend": LONG, "push": 3}.get(operation, 0)
        names = 1000 + t * LONG * ENVS + np.arange(count * ENVS).reshape(count, ENVS)
        mask = rng.random(names.shape) < 0.8
        options = {"mask": mask.copy(), "priority": priority and names}
        if operation == "push":
            ring, accepted = jrp.push(ring, {"name": names}, count=count, **options)
            mask &= mask.cumsum(0) <= [capacity_per_env - len(model.items) for model in models]
            np.testing.assert_array_equal(accepted, mask)
        elif count:
            ring = jrp.extend(ring, {"name": names}, **options)
        elif operation == "pop":
            ring, _ = jrp.pop(ring, 2)
            for model in models:
                del model.items[:2]
        elif operation == "clear":
            ring, models = jrp.clear(ring), [EnvModel(capacity_per_env) for _ in range(ENVS)]
        elif priority:
            stored, new = jrp.peek(ring), rng.integers(500, 1500, (capacity_per_env, ENVS))
            ring = jrp.update_priorities(ring, stored.index, new)
            scaled_priority |= zip(np.ravel(stored.data["name"]), new.ravel(), strict=True)
        for step, env in np.argwhere(mask):
            models[env].add(names[step, env])
            scaled_priority[names[step, env]] = names[step, env] if priority else 1

        expected = [model.windows(starts) for model in models]
        assert jrp.stats(ring).starts.tolist() == [*map(len, expected)]
        windows, found = sum(expected, []), jax.device_get(read(ring))  # noqa: RUF017
        assert found.valid.all() if windows else not found.valid.any()
        if windows:
            assert {*map(tuple, found.data["name"].T)} == {*windows}
            total = sum(scaled_priority[window[starts.burn_in]] for window in windows)
            probabilities = [
                scaled_priority[name] / total for name in found.data["name"][starts.burn_in]
            ]
            np.testing.assert_allclose(found.probability, probabilities, rtol=1e-5)


def test_steps_before_the_oldest_or_after_the_newest_item_are_invalid():
    ring = counting_ring(7, capacity=4, first=1)
    window = jrp.sequences(ring, jrp.peek(ring).index[::3], 2, burn_in=1)
    assert window.data.T.tolist() == [[0, 4, 5], [6, 7, 0]]
    assert window.valid.T.tolist() == [[False, True, True], [True, True, False]]
    ring = jrp.update_items(ring, window.index, 10 * window.data)
    assert jrp.peek(ring).data.tolist() == [40, 50, 60, 70]


def test_shift_and_locate_treat_a_rings_stored_items_as_one_episode():
    ring = counting_ring(7, capacity=4, first=1)
    index, steps = jrp.peek(ring).index, [-2, -1, 2, 3]
    assert jrp.items(ring, jrp.shift(ring, index[1], steps)).data.tolist() == [0, 4, 7, 0]
    assert jrp.items(ring, jrp.shift(ring, index[1], steps, clip=True)).data.tolist() == [
        4,
        4,
        7,
        7,
    ]
    where = jrp.locate(ring, index.where([1, 1, 1, 0]))
    assert (where.step.tolist(), where.remaining.tolist()) == ([0, 1, 2, 0], [3, 2, 1, 0])
    assert not where.finished.any()


@pytest.mark.slow
def test_sample_mixed_reads_sequences_from_several_rings():
    rings = [counting_ring(2, first=first, starts=jrp.Starts(2)) for first in (1, 11)]
    window, source = jrp.sample_mixed(rings, KEY, 4, view=lambda *both: jrp.sequences(*both, 2))
    assert window.data.T.tolist() == [[[1, 2], [11, 12]][k] for k in source]


def ring_with_starts(**options):
    starts = jrp.Starts(2, burn_in=1, period=3)
    ring = jrp.init_ring(0, 28, num_envs=4, starts=starts, priority=PLAIN, **options)
    names = np.arange(40).reshape(4, 10).T
    return jrp.extend(ring, names, priority=names)


@jax.jit
def use_ring(ring):
    """Pops, pushes, samples and updates, and returns everything that those calls let us observe."""
    ring, _ = jrp.pop(ring, 2)
    ring, accepted = jrp.push(ring, np.arange(100, 112).reshape(4, 3).T, count=3)
    window = jrp.sequences(ring, jrp.draw(ring, KEY, 1024), 2, burn_in=1)
    ring = jrp.update_items(ring, window.index, -window.data)
    return window.data, accepted, jrp.peek(ring).data, jrp.stats(ring)


def assert_same_behaviour(ring, other):
    """Asserts that two rings give the same results under the same further operations."""
    (windows, *rest), (expected, *expected_rest) = jax.device_get([use_ring(ring), use_ring(other)])
    assert {*map(tuple, windows.T)} == {*map(tuple, expected.T)}
    chex.assert_trees_all_equal(rest, expected_rest)


@pytest.mark.slow
def test_a_ring_with_starts_is_saved_and_restored(tmp_path):
    ring = ring_with_starts()
    jrp.save(tmp_path, ring)
    chex.assert_trees_all_equal(use_ring(jrp.load(tmp_path)), use_ring(ring))
    with laid_out_for("tpu"):
        like = jax.eval_shape(ring_with_starts)
    assert_same_behaviour(
        flax.serialization.from_bytes(like, flax.serialization.to_bytes(ring)), ring
    )
    without = jrp.init_ring(0, 28, num_envs=4, priority=PLAIN)
    with pytest.raises(ValueError, match="starts"):
        jrp.load(tmp_path, without)
    with pytest.raises(ValueError, match="other options"):
        flax.serialization.from_bytes(without, flax.serialization.to_bytes(ring))


@pytest.mark.slow
@needs_shards
def test_a_sharded_ring_with_starts_behaves_like_an_unsharded_one():
    sharding = over(2)
    assert_same_behaviour(ring_with_starts(device=sharding), ring_with_starts())
