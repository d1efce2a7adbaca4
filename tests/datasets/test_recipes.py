"""Runs the recipes in docs/datasets.md on small files in each library's layout."""

import contextlib
import re
import types
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxreplay as jrp
from tests.datasets import layouts
from tests.datasets.layouts import each_episode, true_steps
from tests.project.test_docs import recipes

RECIPES = recipes("datasets.md")
EPISODES = [(4, "timeout"), (2, "terminal"), (3, "terminal"), (4, "timeout")]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(name, **given):
    """Runs a recipe, and returns `(obs, next_obs, terminated, truncated)` for each stored step.

    Every observation and action in the test files contains a single number.
    """
    exec(RECIPES[name], given)
    stored = jax.device_get(jrp.peek(given["buffer"]).data)
    obs, next_obs, action = (
        jax.tree.leaves(x)[0].ravel() for x in (stored.obs, stored.next_obs, stored.action)
    )
    np.testing.assert_array_equal([action, stored.reward], [obs % 7 + 1, obs / 2 + 1])
    return [*zip(obs, next_obs, stored.terminated, stored.truncated, strict=True)]


def test_every_recipe_has_a_test():
    assert {f"test_{re.sub('[- ]', '_', name.lower())}" for name in RECIPES} <= globals().keys()


def test_a_file_of_robomimic_is_read_in_the_order_of_its_demonstrations():
    import h5py

    with h5py.File("low_dim.hdf5", "w") as file:
        file["mask/train"] = [b"demo_0"]
        for number, x in enumerate(each_episode(layouts.FORMS["robomimic"].write, EPISODES * 3)):
            file.create_group(f"data/demo_{number}").update(x)
    buffer = jrp.datasets.from_arrays("low_dim.hdf5", layout="robomimic")
    assert layouts.read_back(buffer) == true_steps(EPISODES * 3, terminations=False)


@pytest.mark.parametrize("size", [1, 2, 3, 50])
@pytest.mark.parametrize("unused_rows", [0, 2])
def test_dreamer(size, unused_rows):
    Path("replay").mkdir()
    data = layouts.joined(layouts.dreamerv3, EPISODES)
    data["dyn/deter"] = np.ones((len(data["image"]), 4))
    # The files of two environments alternate, and each environment's come in a scrambled order.
    for env in "ab":
        for k, start in enumerate(range(0, len(data["image"]), size)):
            rows = np.arange(len(data["image"]))[start : start + size]
            name = f"20240101T{k * 7 % 10}F0-{env}{k}-{env}{k + 1}-{len(rows)}.npz"
            rows = np.append(rows, np.ones(unused_rows, int))
            np.savez(f"replay/{name}", **{name: column[rows] for name, column in data.items()})
    assert run("Dreamer") == true_steps(EPISODES) * 2
    columns = {"image": "observations", "action": "actions", "reward": "previous_rewards"}
    buffer = jrp.datasets.from_episodes(sorted(Path("replay").iterdir()), columns=columns)
    assert layouts.read_back(buffer) == true_steps(EPISODES) * 2


def test_a_recording_of_dreamerv3_may_begin_and_stop_within_an_episode():
    data = layouts.joined(layouts.dreamerv3, EPISODES)
    np.savez("20240101T0F0-a-b-13.npz", **{name: column[2:-2] for name, column in data.items()})
    for read in jrp.datasets.from_episodes, jrp.host.Replay.from_episodes:
        filled = read([*Path().glob("*.npz")], layout="dreamerv3", starts=jrp.Starts(episodes=True))
        stats = filled.stats() if isinstance(filled, jrp.host.Replay) else jrp.stats(filled)
        assert (stats.sizes.sum(), stats.starts) == (9, 2)


def test_exorl():
    Path("buffer").mkdir()
    for number, episode in enumerate(each_episode(layouts.exorl, EPISODES)):
        other_task = {"reward": 0 * episode["reward"], "physics": episode["observation"]}
        np.savez(f"buffer/episode_{number}_4.npz", **episode | other_task)
    states = []
    physics = types.SimpleNamespace(reset_context=contextlib.nullcontext, set_state=states.append)
    task = types.SimpleNamespace(get_reward=lambda _: (states[-1] - 1) / 2 + 1)
    env = types.SimpleNamespace(physics=physics, task=task)
    assert run("ExORL", env=env) == true_steps(EPISODES)


@pytest.mark.parametrize("as_steps", [False, True])
def test_rlds_and_open_x_embodiment(as_steps):
    episodes = [(4, "terminal"), (1, "terminal"), (3, "terminal")]
    demos = each_episode(layouts.FORMS["Open X-Embodiment"].write, episodes)
    if as_steps:
        rows = (zip(*demo.values(), strict=True) for demo in demos)
        demos = [{"steps": [dict(zip(demos[0], x, strict=True)) for x in each]} for each in rows]
    expected = true_steps(episodes, outcomes=False)
    assert run("RLDS and Open X-Embodiment", demos=demos) == expected


def test_stable_baselines3_with_dict_observations_and_box_actions():
    obs = np.float32([[[0]], [[1]]])
    old = types.SimpleNamespace(
        observations={"x": obs},
        next_observations={"x": obs + 1},
        actions=np.float32([[[1, -1]], [[0, 0.5]]]),
        **dict.fromkeys(["rewards", "dones", "timeouts"], np.zeros((2, 1))),
        action_space=types.SimpleNamespace(low=np.float32([-2, 0]), high=np.float32([2, 8])),
        pos=0,
        full=True,
    )
    steps = jrp.peek(jrp.datasets.from_arrays(old, layout="sb3")).data
    assert (steps.action.tolist(), steps.next_obs["x"].tolist()) == ([[2, 0], [0, 6]], [[1], [2]])


def test_lerobot():
    import pandas as pd

    def frame(x):
        columns = {"observation.state": [*x.obs[:, None]], "action": [*x.action[:, None]]}
        columns |= {"next.reward": x.reward, "next.done": x.obs >= x.obs[-2], "next.success": False}
        count = np.arange(len(x.obs))
        return pd.DataFrame(
            columns
            | {
                "episode_index": x.number,
                "frame_index": count,
                "timestamp": count / 10,
                "task_index": 0,
            }
        )

    frames = each_episode(frame, EPISODES)
    Path("pusht/data/chunk-000").mkdir(parents=True)
    frames[0].to_parquet("pusht/data/chunk-000/file-000.parquet")
    pd.concat(frames[1:]).to_parquet("pusht/data/chunk-000/file-001.parquet")
    assert run("LeRobot") == true_steps(EPISODES, outcomes=False, terminations=False)


def test_a_feature_of_lerobot_with_two_axes_is_read():
    import pandas as pd

    columns = layouts.joined(layouts.lerobot, [(3, "timeout")])
    grid = np.arange(18.0).reshape(3, 2, 3)
    pd.DataFrame(columns | {"observation.grid": grid.tolist()}).to_parquet("file.parquet")
    frame = pd.read_parquet("file.parquet")
    buffer = jrp.datasets.from_arrays(frame, layout="lerobot", incomplete_steps="terminate")
    np.testing.assert_array_equal(jrp.peek(buffer).data.obs["observation.grid"], grid)


@pytest.mark.parametrize("capacity", [7, 20])
def test_stable_baselines3(capacity):
    stream = layouts.joined(layouts.FORMS["Stable-Baselines3"].write, EPISODES)
    count, rings = len(stream["dones"]), {name: np.zeros((capacity, 2), "f") for name in stream}
    for t in range(count):
        for name, column in stream.items():
            rings[name][t % capacity] = column[t]
    for name in "observations", "next_observations", "actions":
        rings[name] = rings[name][..., None].astype(np.int64)
    old = types.SimpleNamespace(**rings, pos=count % capacity, full=count >= capacity)
    expected = true_steps(EPISODES)[-capacity:] * 2
    assert run("Stable-Baselines3", model=types.SimpleNamespace(replay_buffer=old)) == expected
    steps = jrp.peek(jrp.datasets.from_arrays(old)).data
    assert steps.action.shape == steps.obs.shape == steps.reward.shape
    old.handle_timeout_termination = False
    assert len(layouts.advice(jrp.datasets.from_arrays, old, layout="sb3")) == 2
