"""Slow reference versions of the estimators, written as float64 sums from their definitions."""

import numpy as np


def random_rollout(seed, shape):
    rng = np.random.default_rng(seed)
    reward, value, next_value = rng.normal(size=(3, *shape))
    terminated, truncated = rng.random((2, *shape)) < 0.15
    return reward, value, next_value, terminated, truncated


def by_column(function, *arrays, **options):
    """Applies a function of `[time]` arrays to each environment of `[time, num_envs]` arrays."""
    columns = zip(*(array.T for array in arrays), strict=True)
    return np.stack([function(*column, **options) for column in columns], axis=-1)


def steps_from(t, terminated, truncated, valid):
    """Yields the steps from t on, until the episode ends, a step is invalid or the arrays end."""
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


def discounted(reward, next_value, terminated, truncated, valid, gamma):
    targets = np.zeros(len(reward))
    for t in np.flatnonzero(valid):
        steps = list(steps_from(t, terminated, truncated, valid))
        bootstrap = 0 if terminated[steps[-1]] else gamma ** len(steps) * next_value[steps[-1]]
        targets[t] = sum(gamma ** (k - t) * reward[k] for k in steps) + bootstrap
    return targets


def lambda_return(reward, next_value, terminated, truncated, valid, gamma, lam):
    """Returns the weighted average of n-step returns. The longest gets all the remaining weight."""
    targets = np.zeros(len(reward))
    for t in np.flatnonzero(valid):
        longest = len(list(steps_from(t, terminated, truncated, valid)))
        for n in range(1, longest + 1):
            part = [each[t : t + n] for each in (reward, next_value, terminated, truncated)]
            weight = lam ** (n - 1) * (1 if n == longest else 1 - lam)
            targets[t] += weight * nstep(*part, n, gamma)[0]
    return targets


def retrace(reward, q, next_value, ratio, terminated, truncated, valid, gamma, lam):
    delta = reward + gamma * np.where(terminated, 0, next_value) - q
    trace, targets = gamma * lam * np.minimum(ratio, 1), np.where(valid, q, 0)
    for t in range(len(reward)):
        for k in steps_from(t, terminated, truncated, valid):
            targets[t] += trace[t + 1 : k + 1].prod() * delta[k]
    return targets


def vtrace(
    reward, value, next_value, ratio, terminated, truncated, valid, gamma, lam, max_rho, max_c
):
    next_value, rho = np.where(terminated, 0, next_value), np.minimum(ratio, max_rho)
    delta, trace = reward + gamma * next_value - value, gamma * lam * np.minimum(ratio, max_c)
    advantages, targets = np.zeros(len(reward)), np.where(valid, value, 0)
    for t in reversed(np.flatnonzero(valid)):
        steps = list(steps_from(t, terminated, truncated, valid))
        targets[t] += sum(trace[t:k].prod() * rho[k] * delta[k] for k in steps)
        bootstrap = next_value[t] + (lam * (targets[t + 1] - value[t + 1]) if steps[1:] else 0)
        advantages[t] = rho[t] * (reward[t] + gamma * bootstrap - value[t])
    return advantages, targets
