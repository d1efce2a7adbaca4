import gc

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from tests.backend import limit_chunks
from tests.datasets.layouts import advice
from tests.helpers import filled, pick, step
from tests.scripts import Setup, recorded, stack

minari = pytest.importorskip("minari")
ALWAYS_JPEG = minari.__version__ == "0.5.3"
FIELDS = ("observations", "actions", "rewards", "terminations", "truncations")


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    limit_chunks(monkeypatch, rows=7)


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
    # The collector's temporary folders warn when freed, which must not happen in a later test.
    gc.collect()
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


@pytest.mark.skipif(not ALWAYS_JPEG, reason="this Minari can store images exactly")
@pytest.mark.parametrize("shape", [(32, 32, 3), (5,)])
def test_uint8_arrays_raise_if_minari_would_compress_them(shape):
    # JPEG preserves a black image, so the trial export alone would not detect the compression.
    black = np.zeros(shape, np.uint8)
    with pytest.raises(ValueError, match=r"compress obs as JPEG.*0\.5\.4"):
        jrp.datasets.to_minari(filled([step(black, black)]), "bytes-v0")
    assert not minari.list_local_datasets()


@pytest.mark.skipif(ALWAYS_JPEG, reason="this Minari cannot store images exactly")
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


def test_environments_are_exported_one_after_another():
    setup = Setup(30, 3, reward_shape=(2,))
    steps, mask, model = recorded(setup, seed=0, steps=25)
    buffer = jrp.extend(setup.buffer(), steps, mask=mask)
    back = jrp.peek(jrp.datasets.from_minari(jrp.datasets.to_minari(buffer, "streams-v0"))).data
    expected = []
    for env in range(3):
        for entry in model.stored(env):
            ends_env = env < 2 and entry is model.stored(env)[-1] and not entry.terminated
            flags = entry.terminated, entry.truncated or ends_env
            fields = entry.frames[-1], entry.action, entry.reward, *flags, entry.next_obs
            expected.append(jrp.Transition(*fields, entry.name))
    chex.assert_trees_all_equal(pick(back, np.s_[:]), stack(expected))


def test_nothing_is_overwritten_or_left_half_written():
    buffer = filled([step(0, 1)])
    jrp.datasets.to_minari(buffer, "taken-v0")
    with pytest.raises(ValueError, match="already exists"):
        jrp.datasets.to_minari(buffer, "taken-v0")
    with pytest.raises(TypeError, match="extras, of dtype bfloat16"):
        jrp.datasets.to_minari(filled([step(0, 1, extras=jnp.bfloat16(1))]), "other-v0")
    assert [*minari.list_local_datasets()] == ["taken-v0"]
    assert jax.tree.leaves(minari.load_dataset("taken-v0")[0].observations)[0].tolist() == [0, 1]


def write_dataset(**columns):
    """Writes a Minari dataset of two episodes, and overrides the second episode's `columns`."""
    import gymnasium

    spaces = gymnasium.spaces
    space = spaces.Dict(x=spaces.Box(0, 9, ()), mission=spaces.Text(9))
    episode = {
        "observations": {"x": np.float32([0, 1, 2]), "mission": ["go"] * 3},
        "actions": np.array([0, 1]),
        "rewards": np.ones(2),
        "terminations": np.array([False, True]),
        "truncations": np.array([False, False]),
        "infos": {"height": np.arange(3), "note": ["a"] * 3},
    }
    episodes = [minari.data_collector.EpisodeBuffer(**x) for x in (episode, episode | columns)]
    return minari.create_dataset_from_buffers(
        "written-v0", episodes, observation_space=space, action_space=spaces.Discrete(2)
    )


@pytest.mark.filterwarnings("ignore:.*(is set to|env_spec is) None")
def test_text_raises_unless_it_is_left_out():
    dataset, summaries = write_dataset(terminations=np.zeros(2, bool)), []
    (options,) = advice(jrp.datasets.from_minari, dataset)
    buffer = jrp.datasets.from_minari(
        dataset, extras=["height"], report=summaries.append, **options
    )
    steps = jax.tree.map(np.ndarray.tolist, jax.device_get(jrp.peek(buffer).data))
    assert (steps.obs, steps.extras) == ({"x": [0, 1, 0, 1]}, {"height": [1, 2, 1, 2]})
    assert summaries == [jrp.datasets.Summary(2, 4, 1, left_out=("observations/mission",))]
    with pytest.raises(TypeError, match="'note' contains text"):
        jrp.datasets.from_minari(dataset, extras=["note"], **options)


@pytest.mark.filterwarnings("ignore:.*(is set to|env_spec is) None")
@pytest.mark.parametrize(
    "columns",
    [
        {"observations": {"x": np.float32([0, 1]), "mission": ["go"] * 2}},
        {"actions": np.array([0, 1, 0])},
        {"truncations": np.zeros(3, bool)},
        {"infos": {"height": np.arange(4)}},
    ],
)
def test_columns_of_unequal_length_raise_an_error_that_names_the_episode(columns):
    name = next(iter(columns.get("infos", columns)))
    with pytest.raises(ValueError, match=rf"In episode 1: data\['{name}'\].* has shape"):
        left_out = {"observations/mission": None}
        jrp.datasets.from_minari(write_dataset(**columns), extras=["height"], columns=left_out)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.parametrize("added", [10, 22, 26])
def test_a_part_of_an_episode_does_not_become_a_whole_one(added, data_format):
    t = np.arange(added)[:, None] + np.array([0, 100])
    steps = jrp.Transition(t, t, 0 * t + 1, t % 10 == 9, t < 0, t + 1)
    buffer = jrp.extend(jrp.init(step(0, 0), 40 if added == 26 else 8, num_envs=2), steps)
    dataset = jrp.datasets.to_minari(buffer, "parts-v0", data_format=data_format)
    back = jrp.datasets.from_minari(dataset, starts=jrp.Starts(episodes=True))
    assert jrp.episodes(back).length.tolist() == jrp.episodes(buffer).length.tolist()
    assert jrp.episodes(back).whole.tolist() == jrp.episodes(buffer).whole.tolist()
    assert jrp.stats(back).starts == jrp.episodes(buffer).whole.sum()


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_each_format_makes_the_round_trip(data_format):
    extras = {"scalar": np.float32(0.5), "count": 3, "a/b": np.ones(2), "on": True}
    steps = [step({"x": np.full(2, t)}, {"x": np.full(2, t + 1)}, extras=extras) for t in range(3)]
    buffer = filled(steps, capacity=3)
    back = jrp.datasets.from_minari(jrp.datasets.to_minari(buffer, "a-v0", data_format=data_format))
    chex.assert_trees_all_equal(jrp.peek(back).data, jrp.peek(buffer).data, strict=True)


@pytest.mark.parametrize(
    ("transition", "metadata", "message"),
    [
        (step({"cam/left": 0}, {"cam/left": 1}), {}, r"obs\['cam/left'\]"),
        (step(0, 1, extras={"a/b": 1, "a": {"b": 2}}), {}, "not read extras/a/b back"),
        (step(0, 1, np.ones(2)), {"data_format": "arrow"}, "cannot store this buffer"),
        (step(0.5, 1.5), {"env": "FrozenLake-v1"}, "not read next_obs back"),
    ],
)
def test_data_that_minari_cannot_read_back_raises_before_writing(
    transition, metadata, message, tmp_path
):
    with pytest.raises(ValueError, match=message):
        jrp.datasets.to_minari(filled([transition]), "space/a-v0", **metadata)
    assert not [*tmp_path.rglob("space")]


def test_a_failed_export_can_be_repeated(tmp_path, monkeypatch):
    buffer = filled([step(0, 1)])
    jrp.datasets.to_minari(buffer, "old/a-v0")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(ValueError, match="expert_policy"):
        jrp.datasets.to_minari(buffer, "old/new/b-v0", expert_policy=print, ref_max_score=1.0)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(minari, "load_dataset", lambda _: 1 / 0)
        jrp.datasets.to_minari(buffer, "old/new/b-v0")
    assert sorted(tmp_path.rglob("*")) == before
    assert jrp.datasets.to_minari(buffer, "old/new/b-v0").total_steps == 1


def test_exporting_a_buffer_with_discounts_raises():
    own = jrp.Transition(0.0, 0, 1.0, True, False, 1.0, discount=0.5)
    with pytest.raises(ValueError, match="no field for a step's discount"):
        jrp.datasets.to_minari(jrp.add(jrp.init(own, 4), own), "discounts-v0")
