"""Soft actor-critic with Flax NNX on Gymnasium's Pendulum, in a plain Python loop.

python examples/sac.py [--steps 12000] [--seed 0] [--plot sac.png]
"""

import argparse
import functools
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure
from tqdm import trange

import jaxreplay as jrp

OBS_SIZE, MAX_TORQUE, HIDDEN = 3, 2.0, 64
NUM_ENVS, CAPACITY, BATCH_SIZE, WARM_UP = 2, 100_000, 256, 1_000
GAMMA, LEARNING_RATE, TARGET_RATE, TARGET_ENTROPY = 0.98, 1e-3, 0.01, -1.0
EVALUATIONS, EVALUATION_EPISODES = 12, 30


def network(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Sequential:
    return nnx.Sequential(
        nnx.Linear(inputs, HIDDEN, rngs=rngs),
        nnx.relu,
        nnx.Linear(HIDDEN, HIDDEN, rngs=rngs),
        nnx.relu,
        nnx.Linear(HIDDEN, outputs, rngs=rngs),
    )


class Policy(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.network = network(OBS_SIZE, 2, rngs)
        self.log_temperature = nnx.Param(jnp.zeros(()))

    def __call__(self, obs: jax.Array, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns an action of shape `[..., 1]` and its log-probability.

        `noise` is standard normal, with the shape `[...]`. Zero noise gives the mean action.
        """
        mean, log_std = jnp.moveaxis(self.network(obs), -1, 0)
        log_std = log_std.clip(-5, 2)
        squashed = jnp.tanh(mean + jnp.exp(log_std) * noise)
        log_prob = jax.scipy.stats.norm.logpdf(noise) - log_std - jnp.log(1 - squashed**2 + 1e-6)
        return MAX_TORQUE * squashed[..., None], log_prob


class Critics(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.first, self.second = (network(OBS_SIZE + 1, 1, rngs) for _ in range(2))

    def __call__(self, obs: jax.Array, action: jax.Array) -> jax.Array:
        inputs = jnp.concatenate([obs, action], -1)
        return jnp.stack([self.first(inputs), self.second(inputs)])[..., 0]


class Agent(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.rngs, self.policy, self.critics = rngs, Policy(rngs), Critics(rngs)
        # Give the target critics their own copy of the parameters. `learn_and_act` donates the
        # agent's arrays so that JAX can update them in place, and the same array cannot be donated
        # twice.
        self.targets = jax.tree.map(jnp.copy, self.critics)
        adam = optax.adam(LEARNING_RATE)
        self.policy_optimizer = nnx.Optimizer(self.policy, adam, wrt=nnx.Param)
        self.critic_optimizer = nnx.Optimizer(self.critics, adam, wrt=nnx.Param)

    def learn(self, buffer: jrp.Buffer) -> None:
        batch = jrp.sample(buffer, self.rngs(), BATCH_SIZE, gamma=GAMMA)
        weight = batch.weight * jrp.can_sample(buffer, WARM_UP)
        noise, next_noise = self.rngs.normal((2, BATCH_SIZE))
        temperature = jnp.exp(self.policy.log_temperature[...])
        next_action, next_log_prob = self.policy(batch.next_obs, next_noise)
        next_value = self.targets(batch.next_obs, next_action).min(0) - temperature * next_log_prob
        target = batch.target(next_value)

        def critic_loss(critics: Critics) -> jax.Array:
            return jnp.mean(weight * (critics(batch.obs, batch.action) - target) ** 2)

        def policy_loss(policy: Policy, critics: Critics) -> jax.Array:
            action, log_prob = policy(batch.obs, noise)
            shortfall = jax.lax.stop_gradient(log_prob + TARGET_ENTROPY)
            loss = temperature * log_prob - critics(batch.obs, action).min(0)
            return jnp.mean(weight * (loss - policy.log_temperature[...] * shortfall))

        self.critic_optimizer.update(self.critics, nnx.grad(critic_loss)(self.critics))
        self.policy_optimizer.update(self.policy, nnx.grad(policy_loss)(self.policy, self.critics))
        new, old = nnx.state(self.critics), nnx.state(self.targets)
        nnx.update(self.targets, optax.incremental_update(new, old, TARGET_RATE))


@functools.partial(jax.jit, donate_argnames=("agent", "buffer"))
def learn_and_act(
    agent: Agent, buffer: jrp.Buffer, staged: Any, obs: jax.Array
) -> tuple[Agent, jrp.Buffer, jax.Array]:
    """Adds the newest steps to the buffer, takes one gradient step, and chooses the next actions.

    `staged` contains those steps, as `Staging.take` returns them. All three tasks are in one jitted
    function, because each call from Python into JAX takes time.
    """
    buffer = jrp.extend(buffer, staged)
    agent.learn(buffer)
    return agent, buffer, agent.policy(obs, agent.rngs.normal((NUM_ENVS,)))[0]


def evaluate(policy: Policy) -> float:
    """Returns the policy's mean return when it acts without exploration noise.

    Every Pendulum episode has the same length, so no done mask is needed.
    """
    envs, total, over = gymnasium.make_vec("Pendulum-v1", EVALUATION_EPISODES), 0.0, False
    obs, _ = envs.reset(seed=10_000)
    while not over:
        action, _ = jax.jit(Policy.__call__)(policy, obs, np.zeros(len(obs)))
        obs, reward, _, truncated, _ = envs.step(np.asarray(action))
        total, over = total + reward.mean(), truncated.all()
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=12_000, help="gradient steps")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="sac.png", help="where to save the learning curve")
    args = parser.parse_args()

    env = jrp.envs.GymnasiumAdapter(gymnasium.make_vec("Pendulum-v1", NUM_ENVS))
    buffer = jrp.init(env.example, CAPACITY, num_envs=env.num_envs)
    # A `Staging` keeps each new step in NumPy until the jitted `learn_and_act` adds it to the
    # buffer. That is faster than a separate call of `jrp.add` from Python.
    staging = jrp.Staging(env.example, steps=1, num_envs=env.num_envs)
    agent, obs = Agent(nnx.Rngs(args.seed)), env.reset(seed=args.seed)
    period, scores = max(args.steps // EVALUATIONS, 1), []
    for t in trange(1, period * EVALUATIONS + 1, unit="step"):
        agent, buffer, action = learn_and_act(agent, buffer, staging.take(), obs)
        obs, transition, _, _ = env.step(action)
        staging.add(transition)
        if t % period == 0:
            scores.append(evaluate(agent.policy))
    print(f"agent: return {scores[-1]:.1f}")

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(np.arange(1, EVALUATIONS + 1) * period * NUM_ENVS, scores)
    axes.set(title="SAC on Pendulum", xlabel="transitions", ylabel="return")
    figure.savefig(args.plot, dpi=150)
    print(f"The learning curve is in {args.plot}")


if __name__ == "__main__":
    main()
