"""Tests that the library's samplers, views, updates and summaries work on a `Replay`."""

import functools
import gc
import re
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from jaxreplay.host import Replay
from jaxreplay.host.frames import Frames
from tests.host.comparing import assert_same
from tests.scripts import Setup, recorded

PIXELS = jrp.Hindsight(
    achieved_goal=lambda obs: obs["image"],
    set_goal=lambda obs, goal: {**obs, "goal": goal},
    reward=lambda step: step.reward + 1,
    terminated=lambda step: step.terminated,
)
POSITIONS = jrp.Hindsight(
    achieved_goal=lambda obs: obs["state"][..., 0],
    set_goal=lambda obs, goal: {**obs, "state": obs["state"].at[..., 1].set(goal)},
    reward=lambda step: (step.next_obs["state"].std(-1) == 0).astype(float),
    terminated=lambda step: step.terminated,
)


def with_images(state):
    image = (state[..., None, None, :] + np.arange(32 * 16).reshape(32, 16, 1)).astype(np.uint8)
    return {"state": state, "image": image, "goal": ~image}


def filled(directory=None, **options):
    """Returns a `Replay` and a pure buffer with the same steps."""
    steps, mask, _ = recorded(Setup(60, 3), 0, 40)
    extras = {"id": steps.extras, "latent": np.zeros((40, 3, 2), np.float32)}
    steps = steps.replace(
        obs=with_images(steps.obs), next_obs=with_images(steps.next_obs), extras=extras
    )
    example = jax.tree.map(lambda leaf: leaf[0, 0], steps)
    replay = Replay(example, 60, num_envs=3, directory=directory, **options)
    replay.extend(steps, mask=mask)
    return replay, jrp.extend(jrp.init(example, 60, num_envs=3, **options), steps, mask=mask)


def goals(buffer, key):
    drawn = jrp.draw(buffer, key, 8)
    later = jrp.transitions(buffer, jrp.future(buffer, key, drawn)).next_obs["image"]
    other = jrp.sample(buffer, jax.random.fold_in(key, 1), 8).obs["image"]
    is_later = jnp.expand_dims(jnp.arange(8) < 5, range(1, later.ndim))
    return jrp.transitions(buffer, drawn).obs, jnp.where(is_later, later, other)


def moved(buffer, key):
    sequence = jrp.sample_sequences(buffer, key, 4, 3, cross_episodes=True)
    images = jnp.concatenate([sequence.obs["image"], sequence.next_obs["goal"][-1:]])
    flat = images.swapaxes(0, 1).reshape(16, *images.shape[2:])
    padded = jnp.concatenate([flat[::-2], jnp.zeros_like(flat[:1])])
    return images[1], flat[jnp.array([3, 0, 3])], padded, jnp.stack([flat[0], flat[5]])


def mixed(buffer, key):
    return jrp.sample_mixed([buffer, buffer], key, 8, newest=(2, None))


FUNCTIONS = {
    "goals": goals,
    "moved": moved,
    "mixed": mixed,
    "pixels": lambda b, key: jrp.relabel(b, key, jrp.draw(b, key, 8), PIXELS),
    "positions": lambda b, key: jrp.relabel(b, key, jrp.draw(b, key, 8), POSITIONS),
    "n-step": lambda b, key: jrp.relabel(b, key, jrp.draw(b, key, 8), PIXELS, n_step=3, gamma=0.5),
    "vmap": lambda b, key: jax.vmap(lambda k: jrp.sample(b, k, 2))(jax.random.split(key, 3)),
    "peek": lambda b, key: jrp.peek(b),
    "shift": lambda b, key: jrp.transitions(b, jrp.shift(b, jrp.draw(b, key, (2, 4)), -2)),
    "epoch": lambda b, key: jrp.transitions(b, jrp.draw_epoch(b, key, 8, 1)),
    "scan": lambda b, key: jax.lax.map(lambda k: jrp.sample(b, k, 2), jax.random.split(key, 3)),
    "either leaf": lambda b, key: jax.lax.cond(
        jrp.size(b) > 99, lambda x: x["image"], lambda x: x["goal"], jrp.sample(b, key, 4).obs
    ),
    "cond": lambda b, key: jax.lax.cond(
        jrp.can_sample(b, 5), lambda: jrp.sample(b, key, 4), lambda: jrp.sample(b, key, 4, newest=1)
    ),
}
STACKS = [
    None,
    jrp.FrameStack(3, leaves=["image", "goal"]),
    jrp.FrameStack(2, -1, concatenate=True, padding="repeat", leaves=["image", "goal"]),
]


@pytest.mark.quick_cases(0, 4, 9, 12)
@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_read_gives_what_the_function_gives_for_a_pure_buffer(name, stack, tmp_path):
    replay, buffer = filled(tmp_path, frame_stack=stack)
    function, key = FUNCTIONS[name], jax.random.key(1)
    got = replay.read(lambda buffer, _, key: function(buffer, key), key)
    assert all(type(leaf) is np.ndarray for leaf in jax.tree.leaves(got))
    assert_same(got, jax.jit(function)(buffer, key))


def test_only_the_returned_observations_are_read_and_the_function_is_traced_once(monkeypatch):
    replay, _ = filled()
    read_leaf, reads, traces = Frames.read_leaf, [], []
    monkeypatch.setattr(
        Frames, "read_leaf", lambda *args: reads.append(args[2].size) or read_leaf(*args)
    )

    def images(buffer, key, beta):
        traces.append(None)
        return jrp.sample_sequences(buffer, key, 4, 5, beta=beta).obs["image"]

    first, second = (replay.read(images, beta) for beta in (0.4, 0.5))
    replay.read(images, 0.6)
    assert (reads, len(traces)) == ([20, 20, 20], 1)
    assert (first != second).any()


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: x.astype(float),
        lambda x: x[:, :4],
        lambda x: x[:, ::-1],
        lambda x: x == x[::-1],
        lambda x: x.reshape(2, 32, 32).reshape(2, 2, 32, 16).transpose(0, 2, 3, 1),
        lambda x: jnp.where(jnp.arange(2).reshape(1, 1, 1, 2) == 0, x, x[::-1]),
        lambda x: jnp.concatenate([x, jnp.ones_like(x)]),
        lambda x: x.at[0, 0].set(0),
    ],
)
def test_computing_on_a_large_leaf_raises(compute):
    replay, _ = filled()
    with pytest.raises(TypeError, match="Return the leaf, and compute on it afterwards"):
        replay.read(lambda buffer, key: compute(jrp.sample(buffer, key, 2).obs["image"]))
    assert replay.sample(1).valid.all()


def test_an_index_out_of_range_gives_zeros_only_on_request():
    replay, _ = filled()

    def taken(fill, buffer, key, rows):
        return jnp.take(jrp.sample(buffer, key, 2).obs["image"], rows, 0, fill_value=fill)

    usual, zeros = (functools.partial(taken, fill) for fill in (None, 0))
    assert replay.read(usual, np.array([1, 0])).any((1, 2, 3)).all()
    assert replay.read(zeros, np.array([1, 9])).any((1, 2, 3)).tolist() == [True, False]
    with pytest.raises(IndexError, match="out of range"):
        replay.read(usual, np.array([1, 9]))


def test_a_closed_replay_keeps_no_function_alive():
    replay, _ = filled()
    replay.read(function := lambda buffer, _: jrp.size(buffer))
    alive = weakref.ref(function)
    replay.close()
    del function
    gc.collect()
    assert alive() is None


def test_read_cannot_change_the_replay_or_call_it():
    replay, _ = filled()
    with pytest.raises(TypeError, match="cannot change"):
        replay.read(lambda buffer, _: jrp.clear(buffer))
    with pytest.raises(TypeError, match=r"replay\.add"):
        replay.read(lambda b, _: jrp.size(jrp.extend(b, jrp.peek(b, 1).data)))
    with pytest.raises((TypeError, RuntimeError), match="A Replay cannot be"):
        replay.read(lambda *_: len(replay))
    assert len(replay) == 60


def test_updates_match_the_pure_buffer():
    replay, buffer = filled()
    index, rng = replay.sample_sequences(2, 3).index, np.random.default_rng(0)
    latent, reward = rng.random((3, 2, 2)), rng.random((3, 2))
    replay.update_extras(index, {"latent": latent})
    replay.update_rewards(index, jnp.asarray(reward))
    with pytest.raises(ValueError, match="latent"):
        replay.update_extras(index, {"latent": latent[0]})
    buffer = jrp.update_rewards(jrp.update_extras(buffer, index, {"latent": latent}), index, reward)
    assert_same(replay.read(FUNCTIONS["peek"]), jrp.peek(buffer))


@pytest.mark.quick_cases(0)
@pytest.mark.parametrize("stack", STACKS[:2])
def test_a_replay_is_summarized_like_a_pure_buffer(stack, tmp_path):
    replay, buffer = filled(tmp_path, frame_stack=stack, priority=jrp.Prioritized())
    assert_same(jrp.episodes(replay), jrp.episodes(buffer))
    memory = re.compile(r"[\d.]+ (KiB|bytes)")  # which the handles change a little
    got, expected = (memory.sub("", str(jrp.describe(x))).split() for x in (replay, buffer))
    assert got == expected
    assert len(jrp.plot(replay).axes) == len(jrp.plot(buffer).axes)


def test_other_functions_say_what_to_call_instead():
    replay, key = Replay(step := jrp.Transition(0, 0, 0.0, False, False, 0), 4), jax.random.key(0)
    for call in (
        lambda: jrp.sample(replay, key, 2),
        lambda: jrp.sample_sequences(replay, key, 2, 2),
        lambda: jrp.sample_mixed([replay, replay], key, 2),
        lambda: jrp.draw(replay, key, 2),
        lambda: jrp.draw_epoch(replay, key, 2, 0),
        lambda: jrp.peek(replay),
        lambda: jrp.size(replay),
        lambda: jrp.stats(replay),
        lambda: jrp.can_sample(replay),
        lambda: jrp.add(replay, step),
        lambda: jrp.clear(replay),
        lambda: jrp.resize(replay, capacity=8),
    ):
        with pytest.raises(TypeError, match=r"replay\.read.*Replay\.load"):
            call()
