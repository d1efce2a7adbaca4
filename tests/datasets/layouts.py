"""Writes test episodes in the dataset layout of each library, and lists the steps to expect.

A test describes an episode as `(number of steps, "terminal" or "timeout")`. Episode e has the
observations 100e, 100e + 1 and so on. A step's action and reward are computed from its observation,
so a test notices if a column is read one row off.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import pytest

import jaxreplay as jrp

PADDING = 0.0


def read_back(buffer, rewards=True):
    """Returns the stored steps as `(obs, next_obs, terminated, truncated)` tuples.

    It also asserts that each action and reward belongs to its observation.
    """
    stored = jax.device_get(jrp.peek(buffer))
    steps = jax.tree.map(lambda leaf: leaf[stored.valid], stored.data)
    np.testing.assert_array_equal(steps.action, steps.obs % 7 + 1)
    np.testing.assert_array_equal(steps.reward, (steps.obs / 2 + 1) * rewards)
    fields = steps.obs, steps.next_obs, steps.terminated, steps.truncated & ~steps.terminated
    return list(zip(*(field.tolist() for field in fields), strict=True))


def true_steps(episodes, outcomes=True, terminations=True):
    """Returns the steps that a loader should store for these episodes, in `read_back`'s format.

    `outcomes=False` means that the data lacks the observation that each episode's last step led to.
    `terminations=False` means that the data does not flag terminations, so every end is a
    truncation.
    """
    expected = []
    for e, (n, how) in enumerate(episodes):
        terminated, last = terminations and how == "terminal", 100 * e + n - 1
        steps = [(obs, obs + 1, False, False) for obs in range(100 * e, last)]
        if outcomes:
            steps.append((last, last + 1, terminated, not terminated))
        elif terminated:
            steps.append((last, last, True, False))
        elif steps:
            steps[-1] = last - 1, last, False, True
        expected += steps
    return expected


class Episode:
    """One episode's columns, with a row for each step. Each layout below renames and pads them."""

    def __init__(self, number, steps, how):
        self.number, self.every_obs = number, 100.0 * number + np.arange(steps + 1)
        self.obs, self.next_obs = self.every_obs[:-1], self.every_obs[1:]
        self.action, self.reward = self.obs % 7 + 1, self.obs / 2 + 1
        self.count = np.arange(steps)
        self.first, self.end = self.count == 0, self.count == steps - 1
        self.terminal, self.timeout = self.end & (how == "terminal"), self.end & (how == "timeout")
        self.plain = {"observations": self.obs, "actions": self.action, "rewards": self.reward}
        self.whole = self.plain | {"next_observations": self.next_obs}


def pad_last(column, padding=PADDING):
    return np.append(column, padding)


def pad_first(column, padding=PADDING):
    return np.append(padding, column)


def without(columns, *names):
    return {name: column for name, column in columns.items() if name not in names}


def rlds(x):
    return {
        "observation": x.every_obs,
        "action": pad_last(x.action),
        "reward": pad_last(x.reward),
        "discount": pad_last(1.0 - x.terminal),
        "is_first": pad_last(x.first),
        "is_last": pad_first(x.end),
        "is_terminal": pad_first(x.terminal),
    }


def dreamer(x):
    return rlds(x) | {
        "action": pad_first(x.action),
        "reward": pad_first(x.reward),
        "discount": pad_first(1.0 - x.terminal, 1),
    }


def exorl(x):
    return {name: column for name, column in dreamer(x).items() if not name.startswith("is_")}


def compact(x):
    return {
        "observations": x.every_obs,
        "actions": pad_last(x.action, 3),
        "terminals": pad_last(x.end, 1),
        "valids": pad_last(np.ones_like(x.obs)),
    }


def dm_env(x):
    return exorl(x) | {"step_type": pad_first(1 + x.end)}


def dreamerv3(x):
    columns = dreamer(x) | {"action": pad_last(x.action)}
    columns["image"] = columns.pop("observation")
    return without(columns, "discount") | {"stepid": np.zeros((len(x.every_obs), 20), np.uint8)}


def tdmpc2(x):
    columns = {"action": x.action, "reward": x.reward, "terminated": x.terminal}
    return {"obs": x.every_obs} | {name: pad_first(y, np.nan) for name, y in columns.items()}


def torchrl(x):
    flags = {"done": x.end, "terminated": x.terminal, "truncated": x.timeout}
    following = {"observation": x.next_obs, "reward": x.reward[:, None]}
    following |= {name: flag[:, None] for name, flag in flags.items()}
    at_root = {name: np.zeros((len(x.obs), 1), bool) for name in flags}
    return {"observation": x.obs, "action": x.action, "next": following} | at_root


def rllib(x):
    columns = {"obs": x.obs, "new_obs": x.next_obs, "actions": x.action, "rewards": x.reward}
    flags = {"terminateds": x.terminal, "truncateds": x.timeout}
    return columns | flags | {"eps_id": np.full(len(x.obs), 10**17 - x.number), "t": x.count}


def lerobot(x):
    columns = {"observation.state": x.obs, "action": x.action, "next.reward": x.reward}
    counters = {"episode_index": np.full(len(x.obs), x.number), "frame_index": x.count}
    return columns | counters | {"next.done": x.count >= len(x.obs) - 2, "timestamp": x.count / 10}


def tf_agents(x):
    columns = without(rlds(x), "is_first", "is_last", "is_terminal")
    columns["action"] = pad_last(x.action, 3)  # an action that was never taken
    return columns | {"step_type": pad_first(1 + x.end), "next_step_type": pad_last(1 + x.end)}


class Form(NamedTuple):
    """A way to write episodes.

    `lacks` may list "outcomes" (the observation after an episode's last step), "terminations" and
    "rewards". `needs` may list the arguments "layout" and "incomplete_steps", and "episodes" if the
    rows cannot be read as flat arrays.
    """

    layout: str | None
    write: Callable
    lacks: str = ""
    needs: str = ""


FORMS = {
    "plain": Form(None, lambda x: x.whole | {"terminated": x.terminal, "truncated": x.timeout}),
    "D4RL": Form("d4rl", lambda x: x.whole | {"terminals": x.terminal, "timeouts": x.timeout}),
    "D4RL, raw": Form(
        "d4rl", lambda x: x.plain | {"terminals": x.terminal, "timeouts": x.timeout}, "outcomes"
    ),
    "IQL": Form("iql", lambda x: x.whole | {"masks": 1.0 - x.terminal, "dones_float": 1.0 * x.end}),
    "RLPD": Form("iql", lambda x: x.whole | {"masks": 1.0 - x.terminal, "dones": x.end}),
    "FQL": Form("iql", lambda x: x.whole | {"masks": 1.0 - x.terminal, "terminals": x.end}),
    "OGBench, file": Form(
        "ogbench",
        lambda x: without(compact(x), "valids") | {"terminals": pad_first(x.end)},
        "terminations rewards",
    ),
    "OGBench": Form(
        "ogbench",
        lambda x: without(x.whole, "rewards") | {"terminals": x.end},
        "terminations rewards",
    ),
    "OGBench, compact": Form("ogbench", compact, "terminations rewards"),
    "OGBench, single task": Form(
        "ogbench",
        lambda x: (
            compact(x) | {"rewards": pad_last(x.reward, -1), "masks": pad_last(1 - x.terminal)}
        ),
    ),
    "d3rlpy 1": Form(
        "d3rlpy",
        lambda x: x.plain | {"terminals": x.terminal, "episode_terminals": x.end},
        "outcomes",
    ),
    "robomimic": Form(
        "robomimic",
        lambda x: x.whole | {"states": x.obs[:, None] * [1, 1], "dones": x.count % 2},
        "terminations",
        "layout episodes",
    ),
    "DreamerV1": Form("dreamerv2", exorl, needs="layout episodes"),
    "DreamerV2": Form("dreamerv2", dreamer, needs="layout"),
    "DreamerV3": Form("dreamerv3", dreamerv3, needs="layout"),
    "V-D4RL": Form("dm_env", dm_env),
    "TF-Agents": Form("dm_env", tf_agents),
    "ExORL": Form("dm_env", exorl, needs="layout episodes"),
    "TD-MPC2": Form("tdmpc2", tdmpc2, needs="layout"),
    "RLDS": Form("rlds", rlds),
    "Open X-Embodiment": Form(
        "open_x",
        lambda x: x.plain | {"is_first": x.first, "is_last": x.end, "is_terminal": x.terminal},
        "outcomes",
        "layout incomplete_steps",
    ),
    "LeRobot": Form("lerobot", lerobot, "outcomes terminations", "layout incomplete_steps"),
    "Stable-Baselines3": Form("sb3", lambda x: x.whole | {"dones": x.end, "timeouts": x.timeout}),
    "Stable-Baselines": Form(
        None,
        lambda x: x.plain | {"episode_starts": x.first},
        "outcomes terminations",
        "incomplete_steps",
    ),
    "TorchRL": Form("torchrl", torchrl, needs="layout"),
    "RLlib": Form("rllib", rllib, needs="layout"),
}


def each_episode(write, episodes):
    """Returns a list with the columns of each episode, in the layout that `write` produces."""
    return [write(Episode(number, *episode)) for number, episode in enumerate(episodes)]


def joined(write, episodes):
    """Returns the columns of all episodes, concatenated into flat arrays."""
    return jax.tree.map(lambda *parts: np.concatenate(parts), *each_episode(write, episodes))


def expected_steps(lacks, episodes):
    return true_steps(episodes, "outcomes" not in lacks, "terminations" not in lacks)


def advice(reader, data, **options):
    """Returns the keyword arguments of each call that the reader's error suggests."""
    with pytest.raises((TypeError, ValueError)) as raised:
        reader(data, **options)
    argument = r"(?:layout='\w+'|columns=\{.*?\}|incomplete_steps='\w+')"
    calls = re.findall(rf"{argument}(?:, {argument})?", str(raised.value))
    return [eval(f"dict({call})") for call in calls]


def gives(expected, buffer):
    try:
        return read_back(buffer) == expected
    except AssertionError:
        return False
