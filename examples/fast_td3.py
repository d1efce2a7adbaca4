"""TD3 in the style of FastTD3, with Flax NNX and 1,024 pendulums that step at once.

The actor sees a noisy reading of its pendulum. The critics see the true state and the pendulum's
mass, which changes from episode to episode. The buffer and the normalizer are variables of the
agent's module. Unlike FastTD3, this agent has small networks and no distributional critic.

python examples/fast_td3.py [--steps 3000] [--seed 0] [--plot fast_td3.png]
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from matplotlib.figure import Figure
from tqdm import trange

import jaxreplay as jrp

NUM_ENVS, EPISODE_STEPS, CAPACITY = 1024, 200, 2**19
BATCH_SIZE, N_STEP, GAMMA = 1024, 3, 0.98
HIDDEN, LEARNING_RATE, TARGET_RATE = 64, 2e-3, 0.05
MAX_TORQUE, SENSOR_NOISE, TARGET_NOISE = 2.0, 0.02, 0.1
EXPLORATION_NOISE = jnp.linspace(0.05, 0.8, NUM_ENVS)[:, None]  # each environment has its own
EVALUATIONS = 15


def observe(key: jax.Array, state: jax.Array) -> dict[str, jax.Array]:
    angle, speed, mass = state
    true = jnp.array([jnp.cos(angle), jnp.sin(angle), speed])
    noise = SENSOR_NOISE * jax.random.normal(key, true.shape)
    return {"actor": true + noise, "critic": jnp.append(true, mass)}


def reset(key: jax.Array) -> tuple[Any, jax.Array]:
    state_key, sensor_key = jax.random.split(key)
    low, high = jnp.array([-jnp.pi, -1, 0.7]), jnp.array([jnp.pi, 1, 1.3])
    state = jax.random.uniform(state_key, (3,), minval=low, maxval=high)
    return observe(sensor_key, state), state


def swing(key: jax.Array, state: jax.Array, action: jax.Array) -> tuple[Any, ...]:
    """Steps one pendulum, which is rewarded for standing upright, at the angle 0."""
    (angle, speed, mass), torque = state, MAX_TORQUE * action[0]
    cost = jnp.arctan2(jnp.sin(angle), jnp.cos(angle)) ** 2 + 0.1 * speed**2 + 0.001 * torque**2
    speed = jnp.clip(speed + 0.05 * (15 * jnp.sin(angle) + 3 * torque / mass), -8, 8)
    state = jnp.array([angle + 0.05 * speed, speed, mass])
    return observe(key, state), state, -cost, False, False, {}


def pendulums(stagger: bool) -> jrp.envs.JaxAdapter:
    options = {"num_envs": NUM_ENVS, "max_episode_steps": EPISODE_STEPS, "stagger": stagger}
    return jrp.envs.JaxAdapter(reset, swing, action=jnp.zeros(1), **options)


env, test_env = pendulums(stagger=True), pendulums(stagger=False)


def network(inputs: int, rngs: nnx.Rngs) -> nnx.Sequential:
    first, second = (nnx.Linear(size, HIDDEN, rngs=rngs) for size in (inputs, HIDDEN))
    return nnx.Sequential(first, nnx.relu, second, nnx.relu, nnx.Linear(HIDDEN, 1, rngs=rngs))


class Critics(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.first, self.second = network(5, rngs), network(5, rngs)

    def __call__(self, obs: Any, action: jax.Array) -> jax.Array:
        inputs = jnp.concatenate([obs["critic"], action], -1)
        return 10 * jnp.stack([self.first(inputs), self.second(inputs)])[..., 0]


class Agent(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.actor, self.critics = network(3, rngs), Critics(rngs)
        self.targets = jax.tree.map(jnp.copy, self.critics)  # An array can be donated only once.
        self.actor_optimizer = nnx.Optimizer(self.actor, optax.adam(LEARNING_RATE), wrt=nnx.Param)
        self.critic_optimizer = nnx.Optimizer(
            self.critics, optax.adam(LEARNING_RATE), wrt=nnx.Param
        )
        self.replay = nnx.Variable(jrp.init(env.example, CAPACITY, num_envs=NUM_ENVS))
        self.normalizer = nnx.Variable(jrp.Normalizer.init(env.example.obs))

    def act(self, obs: Any) -> jax.Array:
        return jnp.tanh(self.actor(self.normalizer.get_value().normalize(obs)["actor"]))

    def remember(self, transition: jrp.Transition) -> None:
        # The buffer stores raw observations, because the normalizer keeps changing.
        self.replay.set_value(jrp.add(self.replay.get_value(), transition))
        self.normalizer.set_value(self.normalizer.get_value().update(transition.obs))

    def learn(self, key: jax.Array) -> None:
        sample_key, noise_key = jax.random.split(key)
        batch = jrp.sample(
            self.replay.get_value(), sample_key, BATCH_SIZE, n_step=N_STEP, gamma=GAMMA
        )
        obs, next_obs = map(self.normalizer.get_value().normalize, (batch.obs, batch.next_obs))
        next_action = noisy(noise_key, self.act(batch.next_obs), TARGET_NOISE)
        target = batch.target(self.targets(next_obs, next_action).min(0))

        def critic_loss(critics: Critics) -> jax.Array:
            return ((critics(obs, batch.action) - target[None]) ** 2).mean()

        def actor_loss(actor: nnx.Sequential, critics: Critics) -> jax.Array:
            logits = actor(obs["actor"])  # The penalty keeps `tanh` from saturating.
            return 0.01 * (logits**2).mean() - critics(obs, jnp.tanh(logits)).mean()

        self.critic_optimizer.update(self.critics, nnx.grad(critic_loss)(self.critics))
        self.actor_optimizer.update(self.actor, nnx.grad(actor_loss)(self.actor, self.critics))
        new, old = nnx.state(self.critics), nnx.state(self.targets)
        nnx.update(self.targets, optax.incremental_update(new, old, TARGET_RATE))


def noisy(key: jax.Array, action: jax.Array, scale: Any) -> jax.Array:
    return jnp.clip(action + scale * jax.random.normal(key, action.shape), -1, 1)


@nnx.jit(donate_argnums=0)
def train(agent: Agent, obs: Any, state: Any, keys: jax.Array) -> tuple[Any, Any]:
    @nnx.scan(out_axes=nnx.Carry)
    def train_step(carry: tuple[Agent, Any, Any], key: jax.Array) -> tuple[Agent, Any, Any]:
        (agent, obs, state), (act_key, env_key, learn_key) = carry, jax.random.split(key, 3)
        state, step = env.step(env_key, state, noisy(act_key, agent.act(obs), EXPLORATION_NOISE))
        agent.remember(step.transition)
        agent.learn(learn_key)
        return agent, step.obs, state

    return train_step((agent, obs, state), keys)[1:]


@nnx.jit(donate_argnums=0)  # Otherwise NNX would return a copy of the buffer.
def evaluate(agent: Agent, key: jax.Array) -> jax.Array:
    def play(carry: tuple[Any, Any], key: jax.Array) -> tuple[tuple[Any, Any], jax.Array]:
        state, step = test_env.step(key, carry[1], agent.act(carry[0]))
        return (step.obs, state), step.transition.reward.mean()

    return jax.lax.scan(play, test_env.reset(key), jax.random.split(key, EPISODE_STEPS))[1].sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=3000, help="steps of each environment")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="fast_td3.png", help="where to save the learning curve")
    args = parser.parse_args()

    reset_key, train_key, test_key = jax.random.split(jax.random.key(args.seed), 3)
    period = max(args.steps // EVALUATIONS, 1)
    agent, (obs, state) = Agent(nnx.Rngs(args.seed)), env.reset(reset_key)
    keys, returns = jax.random.split(train_key, (EVALUATIONS, period)), [evaluate(agent, test_key)]
    for number in trange(EVALUATIONS):
        obs, state = train(agent, obs, state, keys[number])
        returns.append(float(evaluate(agent, test_key)))
    print(f"Return before training: {returns[0]:.1f}")
    print(f"Return after training: {returns[-1]:.1f}")

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "transitions", "ylabel": "return"})
    axes.plot(jnp.arange(len(returns)) * period * NUM_ENVS, returns)
    figure.savefig(args.plot, dpi=150)
    print(f"The learning curve is in {args.plot}")


if __name__ == "__main__":
    main()
