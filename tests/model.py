"""A reference replay buffer in plain Python, which tests compare the real buffer with.

The model appends every transition to an unbounded log for each environment, and records which part
of each log the real buffer should still store.
"""

import dataclasses
import math

import numpy as np


@dataclasses.dataclass
class Entry:
    """One transition in the model's log."""

    name: int  # a unique number, which the real buffer stores as the transition's extras
    env: int
    position: int  # the position in its environment's log
    frames: list  # the episode's observations up to and including `obs`
    action: int
    reward: np.ndarray
    terminated: bool
    truncated: bool
    next_obs: np.ndarray
    discount: np.ndarray | float = 1.0
    since_clear: int = 0  # the number of steps that its environment added since the last clear
    priority: float = 1.0
    cut: bool = False  # whether `resize` truncated the episode here

    @property
    def ends(self):
        return self.terminated or self.truncated

    @property
    def is_first(self):
        return len(self.frames) == 1


class Model:
    def __init__(self, capacity, num_envs, min_episode_length=1, stack=None, padding="zeros"):
        self.length = math.ceil(capacity / num_envs)
        # This is the documented number of observation slots for each environment: one for each
        # step, plus one for each episode's final observation.
        self.observation_slots = self.length + 1 + math.ceil((self.length - 1) / min_episode_length)
        self.stack, self.padding = stack, padding
        self.logs = [[] for _ in range(num_envs)]
        self.oldest = [0] * num_envs
        self.cleared_at = [0] * num_envs
        self.entries = {}
        self.overwritten = self.evicted = self.breaks = self.refused = 0
        self.largest_priority = 1.0

    def add(self, env, name, obs, action, reward, terminated, truncated, next_obs, discount=1.0):
        log, frames = self.logs[env], [obs]
        if self.stored(env) and not log[-1].ends:
            if np.array_equal(log[-1].next_obs, obs):
                frames = [*log[-1].frames, obs]
            else:
                log[-1].truncated = True
                self.breaks += 1
        entry = Entry(name, env, len(log), frames, action, reward, terminated, truncated, next_obs)
        entry.discount = discount
        entry.priority, entry.since_clear = self.largest_priority, len(log) - self.cleared_at[env]
        log.append(entry)
        self.entries[name] = entry
        if len(self.stored(env)) > self.length:
            self.oldest[env] += 1
            self.overwritten += 1
        while self._observations(env) > self.observation_slots:
            self.oldest[env] += 1
            self.evicted += 1

    def clear(self):
        self.oldest = [len(log) for log in self.logs]
        self.cleared_at = list(self.oldest)
        self.largest_priority = 1.0

    def prioritize(self, names, priorities, new=False):
        """Applies the priorities of one `update_priorities` call, or of one `add` if `new`."""
        stored, largest_before, winners = self.names(), self.largest_priority, {}
        for name, priority in zip(names, priorities, strict=True):
            if name in stored and math.isfinite(priority):
                winners[name] = max(abs(priority), winners.get(name, 0))
            elif name in stored:
                self.refused += 1
                winners.update({name: largest_before} if new else {})
        for name, priority in winners.items():
            self.entries[name].priority = priority
            self.largest_priority = max(self.largest_priority, priority)

    def probabilities(self, alpha, among=None):
        among = self.names() if among is None else among
        scaled_priorities = {name: self.entries[name].priority ** alpha for name in among}
        return {
            name: scaled_priority / sum(scaled_priorities.values())
            for name, scaled_priority in scaled_priorities.items()
            if scaled_priority
        }

    def stored(self, env):
        return self.logs[env][self.oldest[env] :]

    def names(self):
        return {entry.name for env in range(len(self.logs)) for entry in self.stored(env)}

    def read(self, name, n_step, gamma):
        """Returns the expected `Batch` fields of the n-step transition that starts at `name`."""
        first = self.entries[name]
        taken = []
        for entry in self.logs[first.env][first.position : first.position + n_step]:
            taken.append(entry)
            if entry.ends:
                break
        last, reward, factor = taken[-1], 0, np.ones_like(first.reward)
        for entry in taken:
            reward = reward + factor * entry.reward
            factor = factor * gamma * entry.discount
        return {
            "obs": self.stacked(first.frames),
            "action": first.action,
            "reward": reward,
            "discount": 0 * factor if last.terminated else factor,
            "terminated": last.terminated,
            "truncated": last.truncated,
            "steps": len(taken),
            "next_obs": self.stacked([*last.frames, last.next_obs]),
        }

    def window(self, name, length, burn_in=0, cross_episodes=False):
        """Returns the entries of the sequence at `name`, with None for each invalid step."""
        start = self.entries[name]
        log = self.logs[start.env]

        def shown(position):
            if not self.oldest[start.env] <= position < len(log):
                return None
            between = log[min(position, start.position) : max(position, start.position)]
            return log[position] if cross_episodes or not any(e.ends for e in between) else None

        return [shown(start.position + t) for t in range(-burn_in, length)]

    def future(self, name):
        """Returns the entry `name` and the later entries of its episode."""
        return [entry for entry in self.window(name, self.length) if entry]

    def episode(self, name):
        """Returns the names of all stored transitions in the episode of transition `name`."""
        return [entry.name for entry in self.window(name, self.length, self.length) if entry]

    def shift(self, name, steps, clip=False):
        """Returns the name of the transition `steps` later in the same episode, or None."""
        episode = self.episode(name) if name in self.names() else []
        if not episode:
            return None
        place = episode.index(name) + steps
        if clip:
            place = min(max(place, 0), len(episode) - 1)
        return episode[place] if 0 <= place < len(episode) else None

    def locate(self, name):
        entry, later = self.entries[name], self.future(name)
        return {
            "env": entry.env,
            "step": len(entry.frames) - 1,
            "remaining": len(later) - 1,
            "age": len(self.logs[entry.env]) - 1 - entry.position,
            "finished": later[-1].ends and not later[-1].cut,
        }

    def newest(self, count, among=None):
        """Returns the names of each environment's newest `count` transitions in `among`.

        By default, `among` contains all stored transitions.
        """
        among = self.names() if among is None else among
        lists = [[entry.name for entry in log if entry.name in among] for log in self.logs]
        return {name for names in lists for name in names[::-1][:count]}

    def starts(self, rule):
        """Returns the names of the transitions that the `Starts` in `rule` allows to be sampled."""

        def eligible(entry):
            number = len(entry.frames) - 1
            window = self.window(entry.name, rule.length, rule.burn_in, rule.cross_episodes)
            in_period = (entry.since_clear if rule.cross_episodes else number) % rule.period == 0
            return (
                all(window)
                and (in_period or (window[-1].ends and not rule.cross_episodes))
                and (not rule.full_stack or len(entry.frames) >= self.stack)
                and (not rule.episodes or (entry.is_first and self.locate(entry.name)["finished"]))
            )

        return {name for name in self.names() if eligible(self.entries[name])}

    def stacked(self, frames):
        if self.stack is None:
            return frames[-1]
        pad = frames[0] if self.padding == "repeat" else np.zeros_like(frames[0])
        return np.stack(([pad] * self.stack + frames)[-self.stack :])

    def _observations(self, env):
        stored = self.stored(env)
        return len(stored) + 1 + sum(entry.is_first for entry in stored[1:])
