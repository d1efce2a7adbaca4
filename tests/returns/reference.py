"""The estimators as forward sums in float64, straight from their definitions."""

import numpy as np


def random_rollout(seed, shape):
    rng = np.random.default_rng(seed)
    reward, value, next_value = rng.normal(size=(3, *shape))
    terminated, truncated = rng.random((2, *shape)) < 0.15
    return reward, value, next_value, terminated, truncated


def by_column(function, *arrays, **options):
    columns = zip(*(array.T for array in arrays), strict=True)
    return np.stack([function(*column, **options) for column in columns], axis=-1)


def steps_from(t, terminated, truncated, valid):
    """The steps from t to the end of its episode, of the valid run or of the arrays."""
    for k in range(t, len(terminated)):
        if not valid[k]:
            return
        yield k
        if terminated[k] or truncated[k]:
            return


def gae(reward, value, next_value, terminated, truncated, valid, gamma, lam):
    delta = reward + gamma * np.where(terminated, 0, next_value) - value
    return [
        sum(
            (gamma * lam) ** (k - t) * delta[k] for k in steps_from(t, terminated, truncated, valid)
        )
        for t in range(len(reward))
    ]


def nstep(reward, next_value, terminated, truncated, n_step, gamma):
    targets = []
    for t in range(len(reward)):
        steps = list(steps_from(t, terminated, truncated, np.ones(len(reward))))[:n_step]
        bootstrap = 0 if terminated[steps[-1]] else gamma ** len(steps) * next_value[steps[-1]]
        targets.append(sum(gamma ** (k - t) * reward[k] for k in steps) + bootstrap)
    return targets
