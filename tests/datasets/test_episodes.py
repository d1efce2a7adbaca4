import weakref

import jax
import numpy as np
import pytest

import jaxreplay as jrp
from jaxreplay.datasets import convert
from tests.backend import limit_chunks
from tests.datasets.layouts import advice, each_episode, joined, read_back, true_steps

EPISODES = [(2, "timeout"), (1, "terminal"), (3, "terminal"), (3, "timeout")]


def with_final_obs(x):
    return x.plain | {"observations": x.every_obs, "terminations": x.terminal}


@pytest.mark.parametrize("capacity", [None, 20])
@pytest.mark.parametrize(
    ("write", "outcomes"),
    [
        (with_final_obs, True),
        (lambda x: x.plain | {"terminated": x.terminal.any()}, False),
        (
            lambda x: {
                "obs": x.every_obs,
                "acts": x.action,
                "rews": x.reward,
                "terminal": x.terminal[-1],
            },
            True,
        ),
        (lambda x: x.whole | {"is_terminal": x.terminal[:, None]}, True),
    ],
)
def test_each_episode_format_gives_the_expected_steps(write, outcomes, capacity):
    options = {"capacity": capacity, "incomplete_steps": "raise" if outcomes else "drop"}
    buffer = jrp.datasets.from_episodes(iter(each_episode(write, EPISODES)), **options)
    assert read_back(buffer) == true_steps(EPISODES, outcomes)
    assert buffer.capacity == (capacity or jrp.size(buffer))


def test_unflagged_episodes_are_truncated_unless_shorter_than_the_time_limit():
    episodes = [(3, "timeout"), (1, "terminal"), (3, "timeout"), (2, "terminal")]
    given = each_episode(lambda x: x.plain | {"observations": x.every_obs}, episodes)
    assert read_back(jrp.datasets.from_episodes(given)) == true_steps(episodes, terminations=False)
    assert read_back(jrp.datasets.from_episodes(given, max_episode_steps=3)) == true_steps(episodes)


def test_episodes_stay_separate_when_one_starts_where_the_last_ended():
    given = [{"obs": [t, t + 1], "action": [0]} for t in range(3)] + [{"obs": [9], "action": []}]
    assert jrp.peek(jrp.datasets.from_episodes(given)).data.truncated.tolist() == [True] * 3


def test_episodes_are_not_kept_in_memory_when_capacity_is_given(monkeypatch):
    limit_chunks(monkeypatch, rows=8)
    alive, alive_counts = weakref.WeakValueDictionary(), []
    take_rows = convert.take_rows

    def watched(tree, rows):
        part = take_rows(tree, rows)
        alive.update({id(leaf): leaf for leaf in jax.tree.leaves(part)})
        return part

    monkeypatch.setattr(convert, "take_rows", watched)

    def episodes():
        # Every episode reuses this array.
        obs = np.zeros((2, 1024), np.uint8)
        for number in range(200):
            obs[:] = [[number], [number + 1]]
            alive_counts.append(len(alive))
            yield {"obs": obs, "action": [number]}

    buffer = jrp.datasets.from_episodes(episodes(), capacity=50, keep_newest=True)
    steps = jrp.peek(buffer).data
    assert steps.obs[:, 0].tolist() == steps.action.tolist() == [*range(150, 200)]
    assert 0 < max(alive_counts[100:]) <= max(alive_counts[:100]) < 100

    alive_counts.clear()
    with pytest.raises(ValueError, match=r"at least 56 transitions.*keep_newest"):
        jrp.datasets.from_episodes(episodes(), capacity=50)
    assert len(alive_counts) == 56


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"rewards": [1.0] * 4}, ValueError, r"'rewards'. has shape \(4,\), but it needs 3"),
        ({"terminations": [0, 1]}, ValueError, r"'terminations'. has shape \(2,\)"),
        ({"actions": [0]}, ValueError, r"'actions'. has shape \(1,\)"),
        ({"observations": np.zeros(9)}, ValueError, "'observations' has 9"),
        ({"observations": np.zeros((4, 2))}, ValueError, r"obs has rows of float64\[2\]"),
        ({"observations": {"x": np.zeros(4)}}, ValueError, "structure of the first episode"),
        ({"observations": [[0], [1], [2], [3, 4]]}, ValueError, "'observations'. has rows of diff"),
        ({"actions": ["up"] * 3}, TypeError, "'actions' contains text"),
        ({"timed_out": True}, ValueError, "'timed_out'. looks like"),
    ],
)
def test_an_error_names_the_episode_and_the_column(change, error, message):
    episodes = each_episode(with_final_obs, EPISODES)
    episodes[2] |= change
    with pytest.raises(error, match=f"In episode 2: .*{message}"):
        jrp.datasets.from_episodes(episodes)


def test_text_raises_unless_it_is_left_out(capsys):
    episode = {
        "observation": {"x": [0.0, 1.0], "mission": ["pick", "pick"]},
        "action": [0],
        "info": {"note": [b"a"], "height": [2.0]},
        "task": "pick",
    }
    options = {"extras": ["info"]}
    for name in "observation/mission", "info/note":
        options |= advice(jrp.datasets.from_episodes, [episode], **options)[0]
        assert name in options["columns"]
    steps = jrp.peek(jrp.datasets.from_episodes([episode], **options)).data
    assert (steps.obs.keys(), steps.extras["info"].keys()) == ({"x"}, {"height"})
    assert "Left out: observation/mission, info/note, task." in capsys.readouterr().err
    episode["observation"] = [0, 1]
    for options in ({"extras": ["info/note"]}, {"columns": {"task": "observations"}}):
        with pytest.raises(TypeError, match=r"'(info/note|task)' contains text"):
            jrp.datasets.from_episodes([episode], **options)


def test_an_extra_with_a_row_per_observation_drops_its_last_row():
    episode = {"obs": [0, 1, 2], "action": [0, 0], "qpos": [5, 6, 7]}
    buffer = jrp.datasets.from_episodes([episode], extras="qpos")
    assert jrp.peek(buffer).data.extras["qpos"].tolist() == [5, 6]


def test_numbered_columns_of_d3rlpy_2_are_read_as_episodes(tmp_path):
    import h5py

    episodes = EPISODES * 3
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.update(columns=["observations", "actions"], num_episodes=len(episodes), version="2.1")
        for k, x in enumerate(each_episode(lambda x: x, episodes)):
            file.update({f"observations_{k}_{j}": x.obs * (j + 1) for j in range(2)})
            file.update({f"actions_{k}": x.action, f"rewards_{k}": x.reward[:, None]})
            file[f"terminated_{k}"] = x.terminal[-1]
    buffer = jrp.datasets.from_arrays(tmp_path / "data.h5")
    steps = jax.device_get(jrp.peek(buffer).data)
    fields = steps.obs["0"], steps.next_obs["1"] / 2, steps.terminated, steps.truncated
    assert [*zip(*fields, strict=True)] == true_steps(episodes, outcomes=False)


@pytest.mark.parametrize(
    ("episodes", "error", "message"),
    [
        (joined(with_final_obs, EPISODES), TypeError, "from_arrays"),
        ("episodes", TypeError, "list of dicts or of paths"),
        ([], ValueError, "no complete transition"),
        ([[1, 2]], TypeError, "episode 0: data must be a dict"),
    ],
)
def test_invalid_episodes_raise_helpful_errors(episodes, error, message):
    with pytest.raises(error, match=message):
        jrp.datasets.from_episodes(episodes)


@pytest.mark.parametrize("order", [1, -1])
def test_rewards_in_only_some_episodes_raise(order):
    bare = {"observations": [0, 1], "actions": [0]}
    with pytest.raises(ValueError, match=r"episode 1: the episode has (no )?'rewards', unlike"):
        jrp.datasets.from_episodes([bare, bare | {"rewards": [1.0]}][::order], progress=False)


def test_every_loaded_episode_can_be_drawn_as_a_whole_episode():
    whole, episodes = jrp.Starts(episodes=True), each_episode(with_final_obs, EPISODES)
    buffer = jrp.datasets.from_episodes(episodes, starts=whole, progress=False)
    assert jrp.stats(buffer).starts == len(EPISODES)
