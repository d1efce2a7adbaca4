"""Prioritized double DQN on Atari, in a plain Python loop that can resume from a checkpoint.

You can stop the script at any time. When you run it again, it continues from its last checkpoint.
The default run is short. Playing well takes millions of steps, for which you need a GPU or TPU.
With --on-disk, the frames are kept in files in the folder, so the buffer may be larger than the
device's memory. A run can resume with or without that option.

python examples/atari.py [--game breakout] [--steps 2000] [--capacity 100000] [--folder atari-run]
"""

import argparse
import functools
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import ale_py
import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from tqdm import trange

import jaxreplay as jrp

NUM_ENVS, BATCH_SIZE, WARM_UP = 8, 32, 2_000
N_STEP, GAMMA, ALPHA, BETA = 3, 0.99, 0.5, 0.4
TARGET_PERIOD, EXPLORATION_STEPS = 1_000, 50_000
OPTIMIZER = optax.adam(1e-4, eps=1.5e-4)


class QNetwork(nn.Module):
    actions: int

    @nn.compact
    def __call__(self, stack: jax.Array) -> jax.Array:
        hidden = jnp.moveaxis(stack, 1, -1) / 255
        for features, size, stride in [(16, 8, 4), (32, 4, 2)]:
            hidden = nn.relu(nn.Conv(features, (size, size), stride, "VALID")(hidden))
        return nn.Dense(self.actions)(nn.relu(nn.Dense(256)(hidden.reshape(len(stack), -1))))


class Learner(NamedTuple):
    params: Any
    target_params: Any
    optimizer_state: Any


@functools.partial(jax.jit, static_argnames="network")
def act(network: QNetwork, params: Any, obs: jax.Array, key: jax.Array, t: int) -> jax.Array:
    explore_key, action_key, _ = jax.random.split(jax.random.fold_in(key, t), 3)
    epsilon = optax.linear_schedule(1.0, 0.01, EXPLORATION_STEPS)(t)
    return jnp.where(
        jax.random.bernoulli(explore_key, epsilon, (NUM_ENVS,)),
        jax.random.randint(action_key, (NUM_ENVS,), 0, network.actions),
        network.apply(params, obs).argmax(-1),
    )


@functools.partial(jax.jit, static_argnames="network")
def train(network: QNetwork, learner: Learner, batch: jrp.Batch, t: int) -> tuple[Learner, Any]:
    """Takes one gradient step, and returns the new learner and the batch's TD errors."""
    rows, best = jnp.arange(BATCH_SIZE), network.apply(learner.params, batch.next_obs).argmax(-1)
    next_value = network.apply(learner.target_params, batch.next_obs)[rows, best]
    target = batch.target(next_value)

    def loss(params: Any) -> tuple[jax.Array, jax.Array]:
        td_error = target - network.apply(params, batch.obs)[rows, batch.action]
        return jnp.mean(batch.weight * optax.huber_loss(td_error)), td_error

    grads, td_error = jax.grad(loss, has_aux=True)(learner.params)
    updates, optimizer_state = OPTIMIZER.update(grads, learner.optimizer_state)
    params = optax.apply_updates(learner.params, updates)
    target_params = optax.periodic_update(params, learner.target_params, t, TARGET_PERIOD)
    return Learner(params, target_params, optimizer_state), td_error


@functools.partial(jax.jit, static_argnames="network", donate_argnames="buffer")
def learn(
    network: QNetwork, learner: Learner, buffer: jrp.Buffer, staged: Any, key: jax.Array, t: int
) -> tuple[Learner, jrp.Buffer]:
    """Adds the newest steps to the buffer, takes one gradient step, and updates the priorities.

    `staged` contains those steps, as `Staging.take` returns them.
    """
    buffer = jrp.extend(buffer, staged)
    *_, key = jax.random.split(jax.random.fold_in(key, t), 3)
    batch = jrp.sample(buffer, key, BATCH_SIZE, n_step=N_STEP, gamma=GAMMA, beta=BETA)
    learner, td_error = train(network, learner, batch, t)
    return learner, jrp.update_priorities(buffer, batch.index, td_error)


def learn_from_disk(
    network: QNetwork, learner: Learner, replay: jrp.host.Replay, t: int
) -> Learner:
    """Takes one gradient step, and updates the priorities. A `Replay` is used outside `jit`."""
    batch = replay.sample(BATCH_SIZE, n_step=N_STEP, gamma=GAMMA, beta=BETA)
    learner, td_error = train(network, learner, batch, t)
    replay.update_priorities(batch.index, td_error)
    return learner


def size(buffer: jrp.Buffer | jrp.host.Replay) -> int:
    return len(buffer) if isinstance(buffer, jrp.host.Replay) else int(jrp.size(buffer))


def save(folder: Path, buffer: jrp.Buffer | jrp.host.Replay, run: dict[str, Any]) -> Future[None]:
    """Saves `run`, which has the learner and the progress so far, and starts saving the buffer.

    The buffer is written in the background while training goes on. Its metadata names the file with
    `run`, so the buffer and the learner always come from the same step, even after a kill.
    """
    folder.mkdir(parents=True, exist_ok=True)
    name = f"run-{run['step']}.msgpack"
    (folder / name).write_bytes(flax.serialization.to_bytes(run))
    if isinstance(buffer, jrp.host.Replay):
        return buffer.save(folder / "buffer", wait=False, metadata={"run": name})
    return jrp.save(folder / "buffer", buffer, wait=False, metadata={"run": name})


def finish_save(folder: Path, saving: Future[None] | None) -> None:
    """Waits for the last save, raises its error if it failed, and deletes older learners."""
    if saving is not None:
        saving.result()
        in_use = folder / jrp.load_metadata(folder / "buffer")["run"]
        for file in set(folder.glob("run-*.msgpack")) - {in_use}:
            file.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--game", default="breakout")
    parser.add_argument(
        "--steps", type=int, default=2000, help="steps per environment, including earlier runs"
    )
    parser.add_argument("--capacity", type=int, default=100_000)
    parser.add_argument("--folder", type=Path, default="atari-run", help="the checkpoints' folder")
    parser.add_argument("--on-disk", action="store_true", help="keep the frames in files")
    parser.add_argument("--save-every", type=int, default=10_000, help="steps between checkpoints")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="atari.png", help="where to save the learning curve")
    args = parser.parse_args()

    env = jrp.envs.AleAdapter(ale_py.AtariVectorEnv(args.game, NUM_ENVS))
    network = QNetwork(int(env.env.single_action_space.n))
    network_key, key = jax.random.split(jax.random.key(args.seed))
    params = network.init(network_key, np.zeros((1, *env.env.single_observation_space.shape)))
    learner = Learner(params, params, OPTIMIZER.init(params))
    run = {"learner": learner, "step": 0, "returns": np.zeros(0)}
    folder, saving = args.folder / args.game, None
    if (folder / "buffer" / "jaxreplay.json").exists():
        name = jrp.load_metadata(folder / "buffer").get("run", "run.msgpack")
        run = flax.serialization.from_bytes(run, (folder / name).read_bytes())
        if args.on_disk:
            buffer = jrp.host.Replay.load(folder / "buffer", directory=folder / "frames")
        else:
            buffer = jrp.load(folder / "buffer")
        print(f"Resuming at step {run['step']}, with {size(buffer)} transitions")
    else:
        options = {"frame_stack": env.frame_stack, "priority": jrp.Prioritized(ALPHA)}
        options["min_episode_length"] = 16  # games last longer, and this nearly halves the memory
        if args.on_disk:
            options |= {"directory": folder / "frames", "seed": args.seed}
        make = jrp.host.Replay if args.on_disk else jrp.init
        buffer = make(env.example, args.capacity, num_envs=NUM_ENVS, **options)

    # A resumed run starts new games. The buffer sees that the first new `obs` differs from the last
    # stored `next_obs`, and treats the unfinished episodes as truncated.
    obs, running = env.reset(seed=args.seed + run["step"]), np.zeros(NUM_ENVS)
    # A `Staging` keeps each new step in NumPy until the jitted `learn` adds it to the buffer. That
    # is faster than a separate call of `jrp.add` from Python.
    staging = jrp.Staging(env.example, steps=1, num_envs=NUM_ENVS)
    for t in trange(run["step"] + 1, args.steps + 1, unit="step"):
        obs, step, _, _ = env.step(act(network, run["learner"].params, obs, key, t))
        staging.add(step)
        is_warming_up = t * NUM_ENVS < min(WARM_UP, buffer.capacity // 2)
        if args.on_disk:
            buffer.extend(staging.take())
            if not is_warming_up:
                run["learner"] = learn_from_disk(network, run["learner"], buffer, t)
        elif is_warming_up:
            buffer = jrp.extend(buffer, staging.take(), donate=True)
        else:
            run["learner"], buffer = learn(network, run["learner"], buffer, staging.take(), key, t)
        running, ended = running + step.reward, step.terminated | step.truncated
        run |= {"step": t, "returns": np.append(run["returns"], running[ended])}
        running[ended] = 0
        if t % args.save_every == 0 or t == args.steps:
            finish_save(folder, saving)
            saving = save(folder, buffer, run)
    finish_save(folder, saving)

    print(f"{len(run['returns'])} episodes; the buffer holds {size(buffer)} transitions")
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(run["returns"], ".")
    axes.set(title=f"DQN on {args.game}", xlabel="episode", ylabel="clipped return")
    figure.savefig(args.plot, dpi=150)
    print(f"The learning curve is in {args.plot}")


if __name__ == "__main__":
    main()
