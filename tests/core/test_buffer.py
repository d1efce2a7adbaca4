import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from tests.helpers import KEY, contents, filled, path, step, stored
from tests.scripts import Setup, recorded, stack
from tests.versions import enable_x64


@pytest.mark.parametrize(("adds", "size"), [(0, 0), (3, 3), (4, 4), (6, 4)])
def test_size_stops_at_capacity(adds, size):
    buffer = jrp.init(step(0, 0), 4)
    for each in path(0, adds):
        buffer = jrp.add(buffer, each)
    assert jrp.size(buffer) == size
    assert jrp.can_sample(buffer) == (size > 0)
    assert jrp.stats(buffer).overwritten == adds - size


def test_extend_past_capacity_keeps_the_newest():
    buffer = jrp.extend(jrp.init(step(0, 0), 4), stack(path(0, 10)))
    assert contents(buffer).obs.tolist() == [6, 7, 8, 9]


def test_extend_with_zero_steps_changes_nothing():
    buffer = filled(path(0, 2))
    nothing = jax.tree.map(lambda leaf: leaf[:0], stack(path(0, 1)))
    chex.assert_trees_all_equal(jrp.extend(buffer, nothing), buffer)


def test_capacity_rounds_up_to_a_multiple_of_num_envs():
    buffer = jrp.init(step(0, 0), 1e3, num_envs=np.int64(16))
    assert (buffer.capacity, buffer.num_envs) == (1008, 16)
    assert jrp.init(step(0, 0), 5).num_envs is None


@pytest.mark.parametrize(
    ("minimum", "expected"), [(0, True), (3, True), (3.5, False), (4, False), (2**31 - 1, False)]
)
def test_can_sample_compares_the_size_with_the_minimum(minimum, expected):
    buffer = filled(path(0, 3))
    assert jrp.can_sample(buffer, minimum) == expected
    assert jax.jit(jrp.can_sample)(buffer, minimum) == expected
    assert not jrp.can_sample(jrp.clear(buffer), minimum)
    assert not jrp.can_sample(buffer, 2**40)


def test_clear_invalidates_indices_and_starts_a_new_episode():
    buffer = filled(path(1, 4), capacity=3, frame_stack=jrp.FrameStack(2))
    index = stored(buffer)
    buffer = jrp.clear(buffer)
    assert jrp.size(buffer) == 0
    for each in path(4, 7):
        buffer = jrp.add(buffer, each)
        assert not jrp.transitions(buffer, index).valid.any()
    assert contents(buffer).obs.tolist() == [[0, 4], [4, 5], [5, 6]]
    assert jrp.stats(buffer).breaks == 0


@pytest.mark.parametrize(
    "write",
    [
        lambda buffer, **options: jrp.add(buffer, step(0, 1), **options),
        lambda buffer, **options: jrp.extend(buffer, stack(path(0, 2)), **options),
        jrp.clear,
    ],
)
def test_only_donation_consumes_the_old_buffer(write):
    old = jrp.init(step(0, 0), 1000)
    copied = write(old)
    write(write(old), donate=True)
    assert jrp.size(old) == 0
    largest = max(jax.tree.leaves(old), key=lambda leaf: leaf.nbytes)
    address = largest.unsafe_buffer_pointer()
    donated = write(old, donate=True)
    assert largest.is_deleted()
    assert address in [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(donated)]
    chex.assert_trees_all_equal(donated, copied)


def test_any_pytree_keeps_its_dtypes():
    def obs(t):
        return {
            "pixels": np.full((2, 3), t, np.uint8),
            "state": (jnp.full(2, t, jnp.bfloat16), np.complex64(t * 1j), np.bool_(t % 2)),
            "nothing": np.zeros(0, np.float32),
        }

    extras = {"key": jax.random.key(7), "count": np.uint32(2**32 - 1), "unused": None}
    added = jrp.Transition(obs(1), [np.int8(-3), np.float16(0.5)], 2, 0, 0, obs(2), extras)
    batch = jrp.sample(filled([added]), KEY, ())
    actual = batch.obs, batch.action, batch.next_obs, batch.extras["count"]
    expected = added.obs, added.action, added.next_obs, extras["count"]
    chex.assert_trees_all_equal(actual, expected)
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    assert batch.extras["key"] == extras["key"]
    assert (batch.reward, batch.reward.dtype) == (2, jnp.float32)


@pytest.mark.slow
def test_64_bit_leaves_are_kept_with_x64():
    with enable_x64():
        first = step(np.float64(1 + 2**-40), np.float64(2), np.full(2, 1 + 2**-40), action=2**40)
        buffer = filled([first, first.replace(obs=np.float64(2), next_obs=np.float64(3))])
        batch = contents(buffer, n_step=2, gamma=0.5)
    assert (batch.obs[0], batch.action[0], batch.steps[0]) == (1 + 2**-40, 2**40, 2)
    assert batch.reward[0].tolist() == [1.5 * (1 + 2**-40)] * 2


@pytest.mark.slow
def test_thousands_of_environments_keep_their_steps_apart():
    envs = np.arange(4096)
    buffer = jrp.init(step(0, 0), 3 * 4096, num_envs=4096)
    for t in range(5):
        zeros = np.zeros(4096, int)
        obs = 10 * envs + t
        buffer = jrp.add(buffer, jrp.Transition(obs, envs, zeros, zeros, zeros, obs + 1))
    batch = jax.device_get(jrp.sample(buffer, KEY, 100_000, n_step=2, gamma=1))
    assert set(batch.action) == set(envs)
    assert set(batch.obs % 10) == {2, 3, 4}
    np.testing.assert_array_equal(batch.next_obs, np.minimum(batch.obs + 2, 10 * batch.action + 5))


@pytest.mark.parametrize(
    ("floats", "frame_stack"), [(255, None), (256, None), (1, jrp.FrameStack(2))]
)
@pytest.mark.slow
def test_one_step_episodes_fill_a_default_buffer(floats, frame_stack):
    steps = [step(np.full(floats, 2.0 * t), np.full(floats, 2.0 * t + 1)) for t in range(40)]
    buffer = jrp.extend(jrp.init(steps[0], 32, frame_stack=frame_stack), stack(steps))
    assert (jrp.size(buffer), jrp.stats(buffer).evicted) == (32, 0)


@pytest.mark.parametrize("num_envs", [None, 16, 1024])
def test_a_million_stacked_atari_steps_cost_little_more_than_their_frames(num_envs):
    frame = jax.ShapeDtypeStruct((84, 84), jnp.uint8)
    options = {"num_envs": num_envs, "frame_stack": jrp.FrameStack(4), "min_episode_length": 16}
    buffer = jax.eval_shape(lambda: jrp.init(step(frame, frame), 10**6, **options))
    total = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(buffer))
    assert total <= 1.08 * 10**6 * 84 * 84


@pytest.mark.parametrize("capacity", [4, 40])
@pytest.mark.slow
def test_peek_and_extend_copy_the_contents_to_another_capacity(capacity):
    setup = Setup(20, 2)
    steps, mask, model = recorded(setup, seed=0, steps=30)
    old = jrp.extend(setup.buffer(), steps, mask=mask)
    moved = Setup(capacity, 2).buffer()
    for skip in range(0, 12, 3):
        part = jrp.peek(old, 3, skip=skip)
        moved = jrp.extend(moved, part.data, mask=part.valid)
    assert jrp.stats(moved).breaks == 0
    actual = jax.device_get(jrp.peek(moved))
    for env in range(2):
        names = [entry.name for entry in model.stored(env)][-capacity // 2 :]
        assert actual.data.extras[actual.valid[:, env], env].tolist() == names
    chex.assert_trees_all_equal(
        jrp.sample(moved, KEY, 64).obs, jrp.items(moved, jrp.draw(moved, KEY, 64)).data.obs
    )
    batch = jax.device_get(jrp.sample(moved, KEY, 64, n_step=3, gamma=0.5))
    for row, name in enumerate(batch.extras):
        for field, expected in model.read(name, 3, 0.5).items():
            np.testing.assert_array_equal(getattr(batch, field)[row], expected, field)
