"""Double DQN with 3-step returns on CartPole: four agents, trained in one compiled program.

python examples/dqn.py [--steps 40000] [--seed 0] [--plot dqn.png]
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import optax
from matplotlib.figure import Figure
from tqdm import tqdm

import jaxreplay as jrp

AGENTS = 4
NUM_ENVS = 8  # for each agent
CAPACITY = 200_000
BATCH_SIZE = 128
WARM_UP = 2_000  # transitions held before learning starts
N_STEP, GAMMA = 3, 0.99
LEARNING_RATE, TARGET_RATE = 1e-3, 0.01
EVALUATIONS, EVALUATION_EPISODES = 40, 32

env, env_params = gymnax.make("CartPole-v1")


class QNetwork(nn.Module):
    @nn.compact
    def __call__(self, obs: jax.Array) -> jax.Array:
        for _ in range(2):
            obs = nn.relu(nn.LayerNorm()(nn.Dense(64)(obs)))
        return nn.Dense(env.num_actions)(obs)


q_values = QNetwork().apply


class Agent(NamedTuple):
    params: Any
    target_params: Any
    optimizer_state: Any
    buffer: jrp.Buffer
    env_state: Any
    obs: jax.Array


def reset_envs(key: jax.Array, count: int) -> tuple[jax.Array, Any]:
    return jax.vmap(env.reset, (0, None))(jax.random.split(key, count), env_params)


def step_envs(key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, ...]:
    keys = jax.random.split(key, len(action))
    return jax.vmap(env.step, (0, 0, 0, None))(keys, state, action, env_params)


def new_agent(key: jax.Array, optimizer: optax.GradientTransformation) -> Agent:
    env_key, network_key = jax.random.split(key)
    obs, env_state = reset_envs(env_key, NUM_ENVS)
    params = QNetwork().init(network_key, obs)
    example = jrp.Transition(
        obs=obs[0], action=0, reward=0.0, terminated=False, truncated=False, next_obs=obs[0]
    )
    buffer = jrp.init(example, CAPACITY, num_envs=NUM_ENVS)
    return Agent(params, params, optimizer.init(params), buffer, env_state, obs)


def act(agent: Agent, key: jax.Array, epsilon: jax.Array) -> Agent:
    """Takes one epsilon-greedy step in every environment, and stores it."""
    explore_key, action_key, env_key = jax.random.split(key, 3)
    action = jnp.where(
        jax.random.bernoulli(explore_key, epsilon, (NUM_ENVS,)),
        jax.random.randint(action_key, (NUM_ENVS,), 0, env.num_actions),
        q_values(agent.params, agent.obs).argmax(-1),
    )
    obs, env_state, reward, terminated, truncated, info = step_envs(
        env_key, agent.env_state, action
    )
    # At an episode's end `obs` is already the next episode's, so store the final one.
    step = jrp.Transition(
        agent.obs, action, reward, terminated, truncated, info["final_observation"]
    )
    return agent._replace(buffer=jrp.add(agent.buffer, step), env_state=env_state, obs=obs)


def learn(agent: Agent, key: jax.Array, optimizer: optax.GradientTransformation) -> Agent:
    """Takes one gradient step on a sampled batch."""
    batch = jrp.sample(agent.buffer, key, BATCH_SIZE, n_step=N_STEP, gamma=GAMMA)
    rows = jnp.arange(BATCH_SIZE)
    best = q_values(agent.params, batch.next_obs).argmax(-1)
    next_value = q_values(agent.target_params, batch.next_obs)[rows, best]
    target = batch.target(next_value)
    # Under vmap a lax.cond runs both branches anyway, so weight the loss instead.
    weight = batch.weight * jrp.can_sample(agent.buffer, WARM_UP)

    def loss(params: Any) -> jax.Array:
        value = q_values(params, batch.obs)[rows, batch.action]
        return jnp.mean(weight * optax.l2_loss(value, target))

    updates, optimizer_state = optimizer.update(jax.grad(loss)(agent.params), agent.optimizer_state)
    params = optax.apply_updates(agent.params, updates)
    target_params = optax.incremental_update(params, agent.target_params, TARGET_RATE)
    return agent._replace(
        params=params, target_params=target_params, optimizer_state=optimizer_state
    )


def evaluate(params: Any, key: jax.Array) -> jax.Array:
    """The greedy policy's mean return over fresh episodes."""

    def step(carry: Any, key: jax.Array) -> tuple[Any, jax.Array]:
        obs, state, running = carry
        action = q_values(params, obs).argmax(-1)
        obs, state, reward, terminated, truncated, _ = step_envs(key, state, action)
        return (obs, state, running & ~terminated & ~truncated), reward * running

    keys = jax.random.split(key, env_params.max_steps_in_episode + 1)
    start = *reset_envs(keys[0], EVALUATION_EPISODES), jnp.ones(EVALUATION_EPISODES, bool)
    _, rewards = jax.lax.scan(step, start, keys[1:])
    return rewards.sum(0).mean()


def train(key: jax.Array, period: int, report: Callable[[], object]) -> jax.Array:
    """Trains one agent, and returns its score after every `period` steps."""
    steps = period * EVALUATIONS
    epsilon = optax.linear_schedule(1.0, 0.05, steps // 4)
    optimizer = optax.adam(optax.linear_schedule(LEARNING_RATE, 0.0, steps))
    agent_key, train_key, evaluation_key = jax.random.split(key, 3)

    def step(agent: Agent, t: jax.Array) -> tuple[Agent, None]:
        act_key, learn_key = jax.random.split(jax.random.fold_in(train_key, t))
        return learn(act(agent, act_key, epsilon(t)), learn_key, optimizer), None

    def train_and_evaluate(agent: Agent, times: jax.Array) -> tuple[Agent, jax.Array]:
        agent, _ = jax.lax.scan(step, agent, times)
        jax.debug.callback(report)
        return agent, evaluate(agent.params, jax.random.fold_in(evaluation_key, times[0]))

    times = jnp.arange(steps).reshape(EVALUATIONS, period)
    return jax.lax.scan(train_and_evaluate, new_agent(agent_key, optimizer), times)[1]


def save_curves(scores: jax.Array, period: int, path: str) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    transitions = jnp.arange(1, EVALUATIONS + 1) * period * NUM_ENVS
    for agent, curve in enumerate(scores):
        axes.plot(transitions, curve, label=f"agent {agent}")
    axes.set(title="DQN on CartPole", xlabel="transitions", ylabel="greedy return")
    axes.legend()
    figure.savefig(path, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=40_000, help="gradient steps for each agent")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="dqn.png", help="where to save the learning curves")
    args = parser.parse_args()

    period = max(args.steps // EVALUATIONS, 1)
    keys = jax.random.split(jax.random.key(args.seed), AGENTS)
    with tqdm(total=period * EVALUATIONS, unit="step") as bar:
        train_one = functools.partial(train, period=period, report=lambda: bar.update(period))
        scores = jax.jit(jax.vmap(train_one))(keys).block_until_ready()

    for agent, curve in enumerate(scores):
        print(f"agent {agent}: greedy return {curve[-1]:.1f}")
    save_curves(scores, period, args.plot)
    print(f"Learning curves are in {args.plot}")


if __name__ == "__main__":
    main()
