from collections import deque

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st

import jaxreplay as jrp
from tests.helpers import KEY, PLAIN, filled, path

OPERATIONS = st.lists(st.sampled_from(["add", "push"] * 4 + ["pop"] * 3 + ["clear"]), max_size=40)


def assert_in_order(items, lists):
    for env, expected in enumerate(lists):
        padding = [0] * (len(items.valid) - len(expected))
        assert np.asarray(items.data["name"])[:, env].tolist() == [*expected, *padding]
        assert np.asarray(items.valid)[:, env].tolist() == [True] * len(expected) + padding


@pytest.mark.parametrize(("capacity_per_env", "envs", "count"), [(1, 1, 1), (3, 2, 2), (20, 3, 3)])
@given(operations=OPERATIONS, seed=st.integers(0, 100))
@pytest.mark.quick_cases(1)
def test_the_ring_matches_deques(capacity_per_env, envs, count, operations, seed):
    ring = jrp.init_ring({"name": 0}, capacity_per_env * envs, num_envs=envs, priority=PLAIN)
    queues, rng = [deque(maxlen=capacity_per_env) for _ in range(envs)], np.random.default_rng(seed)
    rejected, earlier = 0, []
    for t, operation in enumerate(operations):
        names, mask = 1 + t * envs + np.arange(envs), rng.random(envs) < 0.8
        if operation == "add":
            ring = jrp.add(ring, {"name": names}, mask=mask, priority=names)
        elif operation == "push":
            ring, accepted = jrp.push(ring, {"name": names}, mask=mask, priority=names)
            has_space = np.array([len(queue) < capacity_per_env for queue in queues])
            rejected, mask = rejected + (mask & ~has_space).sum(), mask & has_space
            assert accepted.tolist() == mask.tolist()
        elif operation == "pop":
            ring, taken = jrp.pop(ring, count)
            assert_in_order(taken, [[q.popleft() for _ in range(count) if q] for q in queues])
        else:
            ring, queues = jrp.clear(ring), [deque(maxlen=capacity_per_env) for _ in range(envs)]
        for env in np.flatnonzero(mask & (operation in ("add", "push"))):
            queues[env].append(names[env])

        earlier.append(jax.device_get(jrp.peek(ring)))
        assert_in_order(earlier[-1], queues)
        assert int(jrp.stats(ring).refused) == rejected
        stored = [name for queue in queues for name in queue]
        for uniform in (True, False):
            drawn = jax.device_get(jrp.sample(ring, KEY, 4096, uniform=uniform))
            assert set(drawn.data["name"][drawn.valid]) == set(stored)
        np.testing.assert_allclose(drawn.probability * sum(stored), drawn.data["name"], rtol=1e-5)

    for old in earlier:
        again, live = jrp.items(ring, old.index), np.isin(old.data["name"], stored)
        np.testing.assert_array_equal(again.data["name"], old.data["name"] * live)
        np.testing.assert_array_equal(again.valid, live)


def test_a_rollout_is_read_in_time_order_and_cleared():
    def iteration(ring, steps):
        ring, _ = jax.lax.scan(lambda ring, each: (jrp.add(ring, each), None), ring, steps)
        return jrp.clear(ring), jrp.peek(ring)

    def agent(steps):
        example = jax.tree.map(lambda leaf: leaf[0, 0, 0], steps)
        return jax.lax.scan(iteration, jrp.init_ring(example, 5 * 2, num_envs=2), steps)[1]

    obs = jnp.arange(2 * 3 * 5 * 2 * 4, dtype=jnp.uint8).reshape(2, 3, 5, 2, 4)
    steps = {"obs": obs, "done": (obs[..., 0] % 3 == 0,)}
    read = jax.jit(jax.vmap(agent))(steps)
    chex.assert_trees_all_equal(read.data, steps, strict=True)
    assert read.valid.all()


def test_a_ring_works_without_an_environment_axis():
    ring = jrp.extend(jrp.init_ring(np.zeros(2), 3, priority=PLAIN), [[t, t] for t in range(5)])
    ring = jrp.update_priorities(ring, jrp.peek(ring).index, [0, 0, 1])
    assert jrp.sample(ring, KEY, 2).data.tolist() == [[4, 4], [4, 4]]
    ring, accepted = jrp.push(ring, [9, 9], donate=True)
    assert accepted.shape == ()
    assert not accepted
    ring, taken = jrp.pop(ring, 2, donate=True)
    assert taken.data.tolist() == [[2, 2], [3, 3]]
    assert (jrp.size(ring), jrp.stats(ring).overwritten, ring.capacity) == (1, 2, 3)


def test_push_rejects_a_traced_integer_out_of_range():
    ring, accepted = jax.jit(jrp.push)(jrp.init_ring(np.uint8(0), 2), 256)
    assert (accepted, jrp.size(ring), jrp.stats(ring).refused) == (False, 0, 1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda ring: jrp.add(ring, {"x": np.zeros(1)}), ValueError, r"item\['x'\] has shape"),
        (lambda ring: jrp.push(ring, {"y": np.zeros(3)}), ValueError, r"Missing: item\['x'\]"),
        (lambda ring: jrp.extend(ring, {"x": 0.0}), ValueError, "time axis"),
        (lambda ring: jrp.pop(ring, 5), ValueError, "holds only 4"),
        (lambda ring: jrp.peek(ring, 0), ValueError, "count"),
        (lambda ring: jrp.sample(ring, KEY, 2, gamma=0.9), ValueError, "gamma do not apply"),
        (lambda ring: jrp.transitions(ring, jrp.draw(ring, KEY, 1)), TypeError, "got Ring"),
        (lambda ring: jrp.push(ring, {"x": np.zeros((2, 3))}), ValueError, "has shape"),
        (lambda ring: jrp.push(ring, {"x": np.zeros((2, 3))}, count=3), ValueError, "has 2 steps"),
        (lambda ring: jrp.push(ring, {"x": np.zeros((5, 3))}, count=5), ValueError, "holds only 4"),
        (lambda _: jrp.init_ring(0, 4, starts=jrp.Starts(5)), ValueError, "window of 5"),
        (lambda _: jrp.init_ring(0, 4, starts=jrp.Starts(episodes=True)), ValueError, "episodes"),
        (lambda _: jrp.init_ring(0, 4, starts=3), TypeError, "must be a Starts"),
        (lambda _: jrp.pop(filled(path(0, 1))), TypeError, "init_ring, got Buffer"),
        (lambda _: jrp.init_ring({}, 4), ValueError, "at least one array"),
        (lambda _: jrp.init_ring(0, 2**31), ValueError, "int32"),
    ],
)
def test_bad_input_raises(call, error, message):
    with pytest.raises(error, match=message):
        call(jrp.init_ring({"x": np.zeros(3)}, 4))
