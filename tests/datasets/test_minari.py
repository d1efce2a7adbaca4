import gc

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from jaxreplay.datasets import filling
from tests.helpers import filled, pick, step
from tests.scripts import Setup, recorded, stack

minari = pytest.importorskip("minari")
FIELDS = ("observations", "actions", "rewards", "terminations", "truncations")


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(filling, "_CHUNK_ROWS", 7)


@pytest.mark.filterwarnings("ignore:.*is set to None")
@pytest.mark.parametrize(("name", "limit"), [("CartPole-v1", 15), ("Blackjack-v1", 1)])
def test_a_recorded_dataset_makes_the_round_trip(name, limit):
    import gymnasium

    env = minari.DataCollector(gymnasium.make(name, max_episode_steps=limit))
    env.action_space.seed(0)
    for seed in range(12):
        env.reset(seed=seed)
        while not any(env.step(env.action_space.sample())[2:4]):
            pass
    original = env.create_dataset("tests/original-v0")
    env.close()
    gc.collect()  # its temporary folders warn, and should do so in this test
    buffer = jrp.datasets.from_minari("tests/original-v0")
    assert (jrp.size(buffer), jrp.stats(buffer).breaks) == (original.total_steps, 0)
    copy = jrp.datasets.to_minari(buffer, "tests/copy-v0", env=name)
    assert copy.observation_space == original.observation_space
    for ours, theirs in zip(copy, original, strict=True):
        chex.assert_trees_all_equal(
            *([getattr(x, field) for field in FIELDS] for x in (ours, theirs))
        )
    some = jrp.datasets.from_minari(original.filter_episodes(lambda episode: episode.id > 9))
    assert jrp.size(some) == len(original[10]) + len(original[11])


def test_images_and_extras_make_the_round_trip():
    rng = np.random.default_rng(0)
    frames = [
        {"image": rng.integers(0, 256, (32, 32, 3), np.uint8), "on": t % 2 == 0} for t in range(21)
    ]
    steps = [
        step(
            frames[t],
            frames[t + 1],
            t / 3,
            t == 8,
            t in (8, 15),
            extras={"a": (t, np.ones(2)), "b": 0.5},
        )
        for t in range(20)
    ]
    buffer = filled(steps, capacity=18, frame_stack=jrp.FrameStack(2))
    dataset = jrp.datasets.to_minari(buffer, "images-v0")
    assert [len(episode) for episode in dataset] == [7, 7, 4]
    back = jrp.datasets.from_minari(dataset)
    chex.assert_trees_all_equal(jrp.peek(back).data, jrp.peek(buffer).data, strict=True)
    assert jrp.peek(jrp.datasets.from_minari(dataset, extras=["b"])).data.extras.keys() == {"b"}
    with pytest.raises(ValueError, match="no 'c'"):
        jrp.datasets.from_minari(dataset, extras=["c"])


def test_environments_follow_one_another():
    setup = Setup(30, 3, reward_shape=(2,))
    steps, mask, model = recorded(setup, seed=0, steps=25)
    buffer = jrp.extend(setup.buffer(), steps, mask=mask)
    back = jrp.peek(jrp.datasets.from_minari(jrp.datasets.to_minari(buffer, "streams-v0"))).data
    streams = []
    for env in range(3):
        for entry in model.held(env):
            cut = env < 2 and entry is model.held(env)[-1] and not entry.terminated
            flags = entry.terminated, entry.truncated or cut
            fields = entry.frames[-1], entry.action, entry.reward, *flags, entry.next_obs
            streams.append(jrp.Transition(*fields, entry.name))
    chex.assert_trees_all_equal(pick(back, np.s_[:]), stack(streams))


def test_nothing_is_overwritten_or_left_half_written():
    buffer = filled([step(0, 1)])
    jrp.datasets.to_minari(buffer, "taken-v0")
    with pytest.raises(ValueError, match="already exists"):
        jrp.datasets.to_minari(buffer, "taken-v0")
    with pytest.raises(TypeError, match="extras, of dtype bfloat16"):
        jrp.datasets.to_minari(filled([step(0, 1, extras=jnp.bfloat16(1))]), "other-v0")
    assert [*minari.list_local_datasets()] == ["taken-v0"]
    assert jax.tree.leaves(minari.load_dataset("taken-v0")[0].observations)[0].tolist() == [0, 1]
