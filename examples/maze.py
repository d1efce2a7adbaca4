"""Offline goal-conditioned DQN in a maze, trained on a dataset of short random walks.

No walk is long enough to cross the maze, so the policy must combine parts of several walks. To
teach that, each sampled transition gets a goal of one of three kinds: its next state, a later state
of its episode, or any state in the dataset. The baseline is the same learner with only the first
two kinds of goal. The OGBench benchmark mixes goals in this way too. Its goals are one step
earlier, and it rewards being at the very transition that is the goal, whereas this agent is
rewarded for arriving.

python examples/maze.py [--steps 6000] [--seed 0] [--plot maze.png]
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from matplotlib.figure import Figure
from tqdm import tqdm

import jaxreplay as jrp

MAZE = """
###########
#...#.....#
#.#.#.###.#
#.#...#...#
#.#####.###
#.....#...#
###.#.###.#
#...#.....#
###########
"""
WALLS = np.array([[cell == "#" for cell in row] for row in MAZE.split()])
CELLS = np.flatnonzero(~WALLS)  # a state is a cell's index in the flattened maze
MOVES = np.array([-WALLS.shape[1], WALLS.shape[1], -1, 1])
EPISODES, EPISODE_STEPS = 2000, 6
# The probabilities that a goal is the next state, a later state, or any state in the dataset.
MIXTURES = {"mixed goals": (0.2, 0.5, 0.3), "own episode only": (0.2, 0.8, 0.0)}
BATCH_SIZE, GAMMA, LEARNING_RATE, TARGET_RATE = 256, 0.9, 2e-3, 0.05
EVALUATIONS, EVALUATION_STEPS = 30, 30


def move(state: jax.Array, action: jax.Array) -> jax.Array:
    moved = state + jnp.asarray(MOVES)[action]
    return jnp.where(jnp.asarray(WALLS).ravel()[moved], state, moved)


def make_dataset(key: jax.Array) -> jrp.Buffer:
    start_key, action_key = jax.random.split(key)
    states = [jax.random.choice(start_key, CELLS, (EPISODES,))]
    actions = jax.random.randint(action_key, (EPISODE_STEPS, EPISODES), 0, len(MOVES))
    for action in actions:
        states.append(move(states[-1], action))
    walks = zip(np.transpose(states), np.transpose(np.asarray(actions)), strict=True)
    return jrp.datasets.from_episodes({"observations": x, "actions": a} for x, a in walks)


def sample_with_goals(
    dataset: jrp.Buffer, key: jax.Array, mixture: jax.Array
) -> tuple[jrp.Batch, jax.Array]:
    """Samples a batch of transitions, picks a goal for each, and returns `(batch, goals)`.

    `mixture` gives the probabilities that a goal is the next state, a later state of the episode,
    or any state in the dataset. A step that reaches its goal gets reward 0 and discount 0. Every
    other step gets reward -1.
    """
    keys = jax.random.split(key, 4)
    now, anywhere = (jrp.draw(dataset, each, BATCH_SIZE).index for each in keys[:2])
    ahead = jax.random.geometric(keys[2], 1 - GAMMA, now.shape)
    later = jrp.shift(dataset, now, ahead, clip=True)
    kind = jax.random.choice(keys[3], 3, now.shape, p=mixture)
    goal = jrp.transitions(dataset, now.where(kind == 0, later.where(kind == 1, anywhere))).next_obs
    batch = jrp.transitions(dataset, now, gamma=GAMMA)
    arrived = batch.next_obs == goal
    return batch.replace(reward=arrived - 1.0, discount=batch.discount * ~arrived), goal


class QNetwork(nn.Module):
    @nn.compact
    def __call__(self, state: jax.Array, goal: jax.Array) -> jax.Array:
        hidden = nn.relu(nn.Embed(WALLS.size, 128)(state) + nn.Embed(WALLS.size, 128)(goal))
        return nn.Dense(len(MOVES))(nn.relu(nn.Dense(128)(hidden)))


q_values = QNetwork().apply


class Learner(TrainState):
    target_params: Any


def learn(learner: Learner, batch: jrp.Batch, goal: jax.Array) -> Learner:
    target = batch.target(q_values(learner.target_params, batch.next_obs, goal).max(-1))

    def loss(params: Any) -> jax.Array:
        value = q_values(params, batch.obs, goal)[jnp.arange(BATCH_SIZE), batch.action]
        return optax.l2_loss(value, target).mean()

    target_params = optax.incremental_update(learner.params, learner.target_params, TARGET_RATE)
    return learner.apply_gradients(
        grads=jax.grad(loss)(learner.params), target_params=target_params
    )


def evaluate(params: Any) -> jax.Array:
    """Returns the fraction of all (start, goal) pairs that the greedy policy solves."""
    start, goal = jnp.meshgrid(CELLS, CELLS)

    def step(_: int, state: jax.Array) -> jax.Array:
        moved = move(state, q_values(params, state, goal).argmax(-1))
        return jnp.where(state == goal, state, moved)

    return (jax.lax.fori_loop(0, EVALUATION_STEPS, step, start) == goal).mean()


def train(
    mixture: jax.Array,
    dataset: jrp.Buffer,
    key: jax.Array,
    period: int,
    report: Callable[[], object],
) -> jax.Array:
    """Trains one agent, evaluates it every `period` steps, and returns all the success rates."""
    network_key, train_key = jax.random.split(key)
    params, adam = QNetwork().init(network_key, CELLS, CELLS), optax.adam(LEARNING_RATE)
    learner = Learner.create(apply_fn=q_values, params=params, tx=adam, target_params=params)

    def step(learner: Learner, key: jax.Array) -> tuple[Learner, None]:
        return learn(learner, *sample_with_goals(dataset, key, mixture)), None

    def train_and_evaluate(learner: Learner, keys: jax.Array) -> tuple[Learner, jax.Array]:
        learner, _ = jax.lax.scan(step, learner, keys)
        jax.debug.callback(report)
        return learner, evaluate(learner.params)

    keys = jax.random.split(train_key, (EVALUATIONS, period))
    return jax.lax.scan(train_and_evaluate, learner, keys)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=6000, help="gradient steps for each agent")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="maze.png", help="where to save the learning curves")
    args = parser.parse_args()

    data_key, key = jax.random.split(jax.random.key(args.seed))
    dataset, period = make_dataset(data_key), max(args.steps // EVALUATIONS, 1)
    with tqdm(total=period * EVALUATIONS, unit="step") as bar:
        train_one = functools.partial(train, period=period, report=lambda: bar.update(period))
        both = jax.jit(jax.vmap(train_one, (0, None, None)))
        scores = both(jnp.array([*MIXTURES.values()]), dataset, key).block_until_ready()

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "gradient steps", "ylabel": "success rate"})
    for name, curve in zip(MIXTURES, scores, strict=True):
        print(f"{name}: success rate {curve[-1]:.3f}")
        axes.plot(jnp.arange(1, EVALUATIONS + 1) * period, curve, label=name)
    axes.legend(title=f"A maze, from walks of {EPISODE_STEPS} steps")
    figure.savefig(args.plot, dpi=150)
    print(f"Learning curves are in {args.plot}")


if __name__ == "__main__":
    main()
