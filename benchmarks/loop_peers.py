"""The cycles that users of NumPy and PyTorch buffers write, each on a full buffer."""

import logging
from collections.abc import Callable
from typing import Any

import cpprb
import gymnasium
import jax
import numpy as np
import torch
import torchrl.data
from stable_baselines3.common.buffers import ReplayBuffer
from tensordict import TensorDict

import jaxreplay as jrp
from benchmarks import workload
from benchmarks.workload import ACTION_SIZE, ALPHA, BATCH_SIZE, BETA, CAPACITY, NUM_ENVS, OBS_SIZE

logging.getLogger("torchrl").setLevel(logging.WARNING)  # it would print into the table

# Does the cycle of the step with this number. Each library gets its input ready-made.
LoopCycle = Callable[[int], Any]


def unstack(data: Any) -> list[Any]:
    return [jax.tree.map(lambda x, t=t: x[t], data) for t in range(len(jax.tree.leaves(data)[0]))]


def _fields(data: jrp.Transition) -> dict[str, np.ndarray]:
    return {
        "obs": data.obs,
        "next_obs": data.next_obs,
        "act": data.action,
        "rew": data.reward,
        "done": data.terminated,
    }


def _rows(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: x.reshape(-1, *x.shape[2:]) for name, x in fields.items()}


def stable_baselines(data: jrp.Transition, time_limits: bool) -> LoopCycle:
    obs, action = (gymnasium.spaces.Box(-9, 9, (n,)) for n in (OBS_SIZE, ACTION_SIZE))
    options = {"handle_timeout_termination": time_limits, "optimize_memory_usage": not time_limits}
    buffer = ReplayBuffer(CAPACITY, obs, action, "cpu", NUM_ENVS, **options)

    def arguments(step: jrp.Transition) -> tuple[Any, ...]:
        infos = [{"TimeLimit.truncated": x} for x in step.truncated]
        done = step.terminated | step.truncated
        return step.obs, step.next_obs, step.action, step.reward, done, infos

    steps = [arguments(step) for step in unstack(data)]
    for step in steps * len(workload.fills(data)):
        buffer.add(*step)

    def cycle(t: int) -> None:
        buffer.add(*steps[t])
        buffer.sample(BATCH_SIZE)

    return cycle


def with_cpprb(data: jrp.Transition, priorities: np.ndarray | None) -> LoopCycle:
    fields = _fields(data)
    spec = {name: {"shape": x.shape[2:] or 1, "dtype": x.dtype} for name, x in fields.items()}
    if priorities is None:
        buffer = cpprb.ReplayBuffer(CAPACITY, spec)
    else:
        buffer = cpprb.PrioritizedReplayBuffer(CAPACITY, spec, alpha=ALPHA)
    for _ in workload.fills(data):
        buffer.add(**_rows(fields))
    steps = unstack(fields)

    def cycle(t: int) -> None:
        buffer.add(**steps[t])
        if priorities is None:
            buffer.sample(BATCH_SIZE)
        else:
            buffer.update_priorities(buffer.sample(BATCH_SIZE, BETA)["indexes"], priorities[t])

    return cycle


def torchrl_lacks_tree() -> str | None:
    """Why TorchRL cannot prioritize here, if its compiled tree does not match this PyTorch."""
    try:
        torchrl.data.PrioritizedSampler(2, ALPHA, BETA)
    except RuntimeError as error:
        return str(error).split(". ")[0]
    return None


def with_torchrl(
    data: jrp.Transition, priorities: np.ndarray | None, tensordicts: bool
) -> LoopCycle:
    def wrap(fields: dict[str, np.ndarray]) -> Any:
        tensors = jax.tree.map(torch.from_numpy, fields)
        return TensorDict(tensors, [len(fields["obs"])]) if tensordicts else tensors

    options = {"storage": torchrl.data.LazyTensorStorage(CAPACITY), "batch_size": BATCH_SIZE}
    if priorities is None:
        buffer = torchrl.data.ReplayBuffer(**options)
    else:
        buffer = torchrl.data.PrioritizedReplayBuffer(alpha=ALPHA, beta=BETA, **options)
        priorities = list(torch.from_numpy(priorities))
    for _ in workload.fills(data):
        buffer.extend(wrap(_rows(_fields(data))))
    steps = [wrap(step) for step in unstack(_fields(data))]

    def cycle(t: int) -> None:
        buffer.extend(steps[t])
        if priorities is None:
            buffer.sample()
        else:
            _, info = buffer.sample(return_info=True)
            buffer.update_priority(info["index"], priorities[t])

    return cycle
