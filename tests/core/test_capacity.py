"""A buffer holds the capacity that was asked for, and refuses sizes past its limits at once."""

import chex
import flax.serialization
import jax
import numpy as np
import pytest

import jaxreplay as jrp
from tests import own_checkpoints
from tests.helpers import KEY, PLAIN, over, step
from tests.layouts import laid_out_for
from tests.versions import needs_shards

KIB = step(np.zeros(256), np.zeros(256))
FRAME = jax.ShapeDtypeStruct((84, 84), np.uint8)


def episodes_of(length, start, stop, shape=(256,), num_envs=None):
    t = np.arange(start, stop)
    t = t if num_envs is None else t[:, None] + 1001 * np.arange(num_envs)
    obs = np.multiply.outer(t, np.ones(shape))
    return jrp.Transition(obs, t, t, (t + 1) % length == 0, t < 0, obs + 1)


@pytest.mark.parametrize("length", [1, 8])
@pytest.mark.parametrize("stack", [None, jrp.FrameStack(2)])
def test_short_episodes_fill_the_capacity_by_default(length, stack):
    steps = episodes_of(length, 0, 1100)
    assert jrp.size(jrp.extend(jrp.init(KIB, 1000, frame_stack=stack), steps)) == 1000
    with jrp.host.Replay(KIB, 1000, frame_stack=stack) as replay:
        replay.extend(steps)
        assert len(replay) == 1000


@pytest.mark.parametrize("make", [jrp.init, jrp.host.Replay])
def test_a_large_buffer_asks_for_min_episode_length(make):
    sizes = r"min_episode_length=1,.* 13.14 GiB.* min_episode_length=16, .* 6.982 GiB"
    with pytest.raises(ValueError, match=sizes):
        make(step(FRAME, FRAME), 10**6, num_envs=16)


def test_small_observations_or_a_small_cost_need_no_choice():
    small = step(np.zeros(255), np.zeros(255))
    assert jax.eval_shape(lambda: jrp.init(small, 10**7)).capacity == 10**7
    assert jax.eval_shape(lambda: jrp.init(step(FRAME, FRAME), 160_000)).capacity == 160_000


def test_can_sample_counts_evicted_transitions_until_the_buffer_is_cleared(tmp_path):
    def largest_minimum(buffer, **options):
        return sum(bool(jrp.can_sample(buffer, n, **options)) for n in range(1, 50))

    buffer = jrp.init(step(0.0, 0.0), 40, num_envs=2, min_episode_length=16)
    for added, expected in (12, 24), (15, 30), (20, 40), (90, 40):
        full = jrp.extend(buffer, episodes_of(1, 0, added, (), num_envs=2))
        assert (jrp.size(full), largest_minimum(full)) == (22, expected)
    assert largest_minimum(full, per_env=True) == 20

    buffer = jrp.extend(jrp.clear(full), episodes_of(1, 0, 5, (), num_envs=2))
    jrp.save(tmp_path, buffer)
    for each in buffer, jrp.load(tmp_path):
        assert largest_minimum(each) == 10
        assert jrp.stats(each).evicted == 158
        assert "158 evicted" in str(jrp.describe(each))
        assert largest_minimum(jrp.extend(each, episodes_of(1, 5, 20, (), num_envs=2))) == 40


@pytest.mark.parametrize(
    ("layout", "options", "agents"),
    [
        ("cpu", {}, None),
        ("cpu", {"priority": PLAIN, "starts": jrp.Starts(2), "differentiable": True}, 3),
        ("tpu", {}, None),
        ("tpu, grouped", {}, None),
        pytest.param("cpu", {"device": 2}, None, marks=needs_shards),
    ],
)
@pytest.mark.slow
@pytest.mark.gate_cases(0)
def test_a_buffer_with_the_earlier_default_opens_into_the_new_one(
    layout, options, agents, tmp_path
):
    options = options | {"device": over(2)} if "device" in options else options
    mapped = (lambda f: jax.vmap(f)) if agents else (lambda f: lambda x: f(x))

    def make(**length):
        shape = {"num_envs": 2, "frame_stack": jrp.FrameStack(3)}
        return mapped(
            lambda _: jrp.init(step(np.zeros(3), np.zeros(3)), 60, **shape, **options, **length)
        )(np.arange(3))

    def extended(buffer, *steps):
        return mapped(lambda x: jrp.extend(x, episodes_of(*steps, (3,), num_envs=2)))(buffer)

    def seen(buffer):
        def read(x):
            batch = jrp.sample(x, KEY, 256, n_step=2, gamma=0.5)
            return jrp.peek(x), batch, jrp.stats(x)

        return jax.device_get(mapped(read)(buffer))

    with laid_out_for(layout):
        old, like = extended(make(min_episode_length=16), 20, 0, 50), make()
        jrp.save(tmp_path / "saved", old)
        loaded = jrp.load(tmp_path / "saved", like=like)
    own_checkpoints.save(tmp_path / "orbax", {"replay": old})
    from_orbax = own_checkpoints.without_a_target(tmp_path / "orbax")["replay"]
    from_flax = flax.serialization.from_bytes(like, flax.serialization.to_bytes(old))
    rebuilt = extended(like, 20, 0, 50)
    for opened in loaded, from_flax, jrp.upgrade(from_orbax, like=like):
        chex.assert_trees_all_equal_shapes_and_dtypes(opened, like)
        chex.assert_trees_all_equal(seen(opened), seen(old))
        later = (seen(extended(each, 1, 50, 75)) for each in (opened, rebuilt))
        chex.assert_trees_all_equal(*later)


def test_a_like_with_less_room_for_observations_raises(tmp_path):
    roomy, tight = (jrp.init(step(0, 0), 60, min_episode_length=n) for n in (1, 16))
    jrp.save(tmp_path, roomy)
    with pytest.raises(ValueError, match="min_episode_length is 1 in the checkpoint"):
        jrp.load(tmp_path, like=tight)
    with pytest.raises(ValueError, match="other options"):
        flax.serialization.from_bytes(tight, flax.serialization.to_bytes(roomy))


def test_a_buffer_with_the_arrays_of_another_min_episode_length_raises():
    """Orbax puts such arrays into the target if it is told to ignore keys that do not match."""
    roomy, tight = (jrp.init(step(0, 0), 60, min_episode_length=n) for n in (1, 16))
    mixed = jax.tree.unflatten(jax.tree.structure(roomy), jax.tree.leaves(tight))
    for use in lambda: jrp.add(mixed, step(0, 0)), lambda: jrp.sample(mixed, KEY, 1):
        with pytest.raises(ValueError, match=r"min_episode_length.*jaxreplay.upgrade"):
            use()


def nested(depth):
    tree = 0
    for _ in range(depth):
        tree = {"inner": tree}
    return tree


@pytest.mark.parametrize(
    "call",
    [
        lambda _: jrp.init(step(0, 0), 100, num_envs=10**10),
        lambda _: jrp.init(step(0, 0), 10**30),
        lambda _: jrp.init(step(nested(5000), 0), 8),
        lambda _: jrp.init_ring(0, 100, num_envs=2**24 + 1),
        lambda _: jrp.init_ring(nested(201), 8),
        lambda _: jrp.Normalizer.init(nested(201)),
        lambda _: jrp.Staging(0, 4, num_envs=10**10),
        lambda _: jrp.host.Replay(step(0, 0), 100, num_envs=10**10),
        lambda _: jrp.FrameStack(2).reset(np.zeros(3), num_envs=10**10),
        lambda buffer: jrp.resize(buffer, num_envs=10**10),
        lambda buffer: jrp.resize(buffer, capacity=10**30),
        lambda buffer: jrp.sample_sequences(buffer, KEY, 1, 10**8),
        lambda buffer: jrp.sequences(buffer, jrp.draw(buffer, KEY, 1), 1, burn_in=2**20),
    ],
)
def test_a_size_past_a_limit_raises(call):
    with pytest.raises(ValueError, match="past the limit of"):
        call(jrp.init(step(0, 0), 100))


@pytest.mark.slow
def test_the_deepest_allowed_pytree_can_be_saved(tmp_path):
    jrp.save(tmp_path, jrp.add(jrp.init_ring(nested(200), 2), nested(200)))
    assert jrp.size(jrp.load(tmp_path)) == 1
