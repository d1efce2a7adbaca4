"""Double DQN on CartPole, with actor threads that collect steps while one learner trains.

Each actor steps its own Gymnasium environments and adds to a shared `Replay`. A rate limit holds
the ratio of training to acting, so the result does not depend on which threads happen to be faster.

python examples/actors.py [--actors 4] [--updates 6000] [--directory FOLDER]
"""

import argparse
import contextlib
import dataclasses
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from tqdm import trange

import jaxreplay as jrp

ENVS_PER_ACTOR, CAPACITY, BATCH_SIZE = 4, 100_000, 128
N_STEP, GAMMA, TARGET_RATE, EXPLORATION_UPDATES = 3, 0.99, 0.02, 1_500
# The learner samples one batch for every 8 new transitions, and may be 8 batches ahead or behind.
RATE_LIMIT = jrp.host.RateLimit(BATCH_SIZE / 8, min_size=1_000, tolerance=8 * BATCH_SIZE)
NETWORK = nn.Sequential([nn.Dense(128), nn.relu, nn.Dense(128), nn.relu, nn.Dense(2)])
OPTIMIZER = optax.adam(optax.linear_schedule(2e-3, 1e-4, 6_000))


class Learner(NamedTuple):
    params: Any
    target_params: Any
    optimizer_state: Any


@dataclasses.dataclass
class Shared:
    """The learner's newest policy, which the actors read, and the actors' results."""

    params: Any
    epsilon: float = 1.0
    returns: list[float] = dataclasses.field(default_factory=list)


@jax.jit
def best_action(params: Any, obs: jax.Array) -> jax.Array:
    return NETWORK.apply(params, obs).argmax(-1)


@jax.jit
def learn(learner: Learner, batch: jrp.Batch) -> Learner:
    rows, best = jnp.arange(BATCH_SIZE), best_action(learner.params, batch.next_obs)
    target = batch.target(NETWORK.apply(learner.target_params, batch.next_obs)[rows, best])

    def loss(params: Any) -> jax.Array:
        value = NETWORK.apply(params, batch.obs)[rows, batch.action]
        return optax.l2_loss(value, target).mean()

    grads = jax.grad(loss)(learner.params)
    changes, optimizer_state = OPTIMIZER.update(grads, learner.optimizer_state)
    params = optax.apply_updates(learner.params, changes)
    target_params = optax.incremental_update(params, learner.target_params, TARGET_RATE)
    return Learner(params, target_params, optimizer_state)


def make_env() -> jrp.envs.GymnasiumAdapter:
    return jrp.envs.GymnasiumAdapter(gymnasium.make_vec("CartPole-v1", ENVS_PER_ACTOR))


def run_actor(replay: jrp.host.Replay, shared: Shared, number: int, seed: int) -> None:
    """Steps this actor's environments and adds their steps, until the `Replay` is closed."""
    env, rng = make_env(), np.random.default_rng([seed, number])
    envs = range(number * ENVS_PER_ACTOR, (number + 1) * ENVS_PER_ACTOR)
    obs, running = env.reset(seed=int(rng.integers(2**31))), np.zeros(ENVS_PER_ACTOR)
    # If this actor fails, `with replay` closes the `Replay`. The learner then stops, and does not
    # wait forever for steps.
    with contextlib.suppress(jrp.host.Closed), replay:
        while True:
            explores = rng.random(ENVS_PER_ACTOR) < shared.epsilon
            random_action = rng.integers(2, size=ENVS_PER_ACTOR)
            action = np.where(explores, random_action, best_action(shared.params, obs))
            obs, step, mask, _ = env.step(action)
            replay.add(step, envs=envs)  # waits while the actors are ahead
            running += step.reward * mask
            ended = (step.terminated | step.truncated) & mask
            shared.returns.extend(running[ended])
            running[ended] = 0


def run_learner(replay: jrp.host.Replay, shared: Shared, updates: int) -> None:
    learner = Learner(shared.params, shared.params, OPTIMIZER.init(shared.params))

    def sample() -> jrp.Batch:
        return replay.sample(BATCH_SIZE, n_step=N_STEP, gamma=GAMMA)  # waits while it is ahead

    # Closing the `Replay` stops the actors, and ends any wait in the prefetching thread.
    with jrp.host.prefetch(sample) as batches, replay:
        for update in trange(1, updates + 1, unit="update"):
            learner = learn(learner, next(batches))
            shared.params = learner.params
            shared.epsilon = max(1 - update / EXPLORATION_UPDATES, 0.02)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--actors", type=int, default=4, help="the number of actor threads")
    parser.add_argument("--updates", type=int, default=6_000, help="the number of gradient steps")
    parser.add_argument("--directory", type=Path, help="keep the observations in this folder")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="actors.png", help="where to save the learning curve")
    args = parser.parse_args()

    example = make_env().example
    shared = Shared(NETWORK.init(jax.random.key(args.seed), np.zeros(example.obs.shape)))
    replay = jrp.host.Replay(
        example,
        CAPACITY,
        num_envs=args.actors * ENVS_PER_ACTOR,
        rate_limit=RATE_LIMIT,
        directory=args.directory,
        seed=args.seed,
    )
    with ThreadPoolExecutor(args.actors) as pool, replay:
        actors = [pool.submit(run_actor, replay, shared, n, args.seed) for n in range(args.actors)]
        with contextlib.suppress(jrp.host.Closed):
            run_learner(replay, shared, args.updates)
    for actor in actors:
        actor.result()  # raises the actor's error, if it failed

    print(f"{len(shared.returns)} episodes; the replay holds {len(replay)} transitions")
    print(f"Mean return of the first 20 episodes: {np.mean(shared.returns[:20]):.1f}")
    print(f"Mean return of the last 20 episodes: {np.mean(shared.returns[-20:]):.1f}")
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(shared.returns, ".")
    axes.set(title=f"DQN on CartPole with {args.actors} actors", xlabel="episode", ylabel="return")
    figure.savefig(args.plot, dpi=150)
    print(f"The learning curve is in {args.plot}")


if __name__ == "__main__":
    main()
