"""A donated step copies no large array, and its temporary memory does not grow with capacity."""

import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest

import jaxreplay as jrp
from tests.helpers import KEY, step
from tests.versions import temporary_bytes

pytestmark = pytest.mark.slow

EXAMPLE = step(jnp.zeros(17), jnp.zeros(17), action=jnp.zeros(6), extras={"logp": 0.0})
PLAIN = {"num_envs": 4}
STACKED = {"num_envs": 4, "frame_stack": jrp.FrameStack(4), "min_episode_length": 16}
PRIORITIZED = {"num_envs": 4, "priority": jrp.Prioritized()}
EVERYTHING = STACKED | PRIORITIZED
ONE_ENV = EVERYTHING | {"num_envs": None}
PERIODIC = jrp.Starts(4, burn_in=2, period=3, full_stack=True)
FULL_WINDOWS = jrp.Starts(4, burn_in=2, cross_episodes=True, period=2, full_stack=True)
RING_WINDOWS = jrp.Starts(6, burn_in=2, period=2)
DIFFERENTIABLE = {"differentiable": True, "min_episode_length": 8}
DISCOUNTED = EXAMPLE.replace(discount=1.0)
WHOLE_EPISODES = EVERYTHING | {"starts": jrp.Starts(episodes=True)}
NETWORK = nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(1)])
OPTIMIZER = optax.adam(1e-3)


def batched(tree, size):
    if size is None:
        return tree
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (size, *jnp.shape(x))), tree)


def sample(buffer, key, **options):
    return jrp.sample(buffer, key, 32, n_step=3, gamma=0.9, beta=0.4, **options)


def add_then_sample(buffer, inputs):
    transition, mask, key = inputs
    buffer = jrp.add(buffer, transition, mask=mask)
    return buffer, sample(buffer, key)


def add_twice_then_sample(buffer, inputs):
    transition, mask, _ = inputs
    return add_then_sample(jrp.add(buffer, transition, mask=~mask), inputs)


def extend_then_sample(buffer, inputs):
    return add_then_sample(jrp.extend(buffer, batched(inputs[0], 3)), inputs)


def sample_then_add(buffer, inputs):
    transition, mask, key = inputs
    buffer, batch = jrp.finish_reads(buffer, sample(buffer, key))
    return jrp.add(buffer, transition, mask=mask), batch


def learn(buffer, batch):
    """Computes a TD update and sets the priorities from the TD errors.

    The errors do not depend on the importance weights, so no data dependency forces XLA to read the
    weights before it writes the priorities.
    """

    def value(params, obs):
        return NETWORK.apply(params, obs.reshape(32, -1))[:, 0]

    def loss(params):
        target = batch.reward + batch.discount * value(params, batch.next_obs)
        td_error = jax.lax.stop_gradient(target) - value(params, batch.obs)
        return jnp.mean(batch.weight * td_error**2), td_error

    params = NETWORK.init(KEY, batch.obs.reshape(32, -1))
    grads, td_error = jax.grad(loss, has_aux=True)(params)
    with jax.numpy_dtype_promotion("standard"):  # Optax relies on implicit promotion
        updates, _ = OPTIMIZER.update(grads, OPTIMIZER.init(params))
    return jrp.update_priorities(buffer, batch.index, td_error), (updates, batch.probability)


def usual_step(buffer, inputs):
    return learn(*add_then_sample(buffer, inputs))


def two_updates(buffer, inputs):
    buffer, first = usual_step(buffer, inputs)
    buffer, second = learn(buffer, sample(buffer, jax.random.fold_in(inputs[2], 1), uniform=True))
    return buffer, (first, second)


def sample_add_update(buffer, inputs):
    return learn(*sample_then_add(buffer, inputs))


def recurrent_step(buffer, inputs):
    """Reads sequences, and writes back extras that do not depend on the extras that it read."""
    transition, mask, key = inputs
    buffer = jrp.add(jrp.add(buffer, transition, mask=mask), transition, mask=~mask)
    window = jrp.sequences(buffer, jrp.draw(buffer, key, 8, per_env=True), 4, burn_in=2)
    buffer = jrp.update_extras(buffer, window.index, {"logp": window.reward})
    return jrp.update_priorities(buffer, window.start, window.reward[2]), window


def goals_epochs_and_mixing(buffer, inputs):
    transition, mask, key = inputs
    buffer = jrp.add(buffer, transition, mask=mask)
    task = jrp.Hindsight(lambda obs: obs, lambda _, goal: goal, lambda s: s.obs.sum(), lambda _: 0)
    side, _ = jrp.validation_split(key, 0.1)
    chosen = jrp.draw_epoch(buffer, key, jrp.size(buffer) % 3, (2, 8), bootstrap=key, split=side)
    batch = jrp.relabel(buffer, key, chosen, task, n_step=2, gamma=0.9)
    other = jrp.init(EXAMPLE, 8, frame_stack=STACKED["frame_stack"])
    mixed, _ = jrp.sample_mixed((buffer, other), key, 8)
    return jrp.update_priorities(buffer, mixed.index[0], mixed.reward), (batch, mixed)


def moving_along_episodes(buffer, inputs):
    """Rewrites rewards and priorities with values computed from their own stored values."""
    transition, mask, key = inputs
    buffer = jrp.add(buffer, transition, mask=mask)
    first = jrp.draw(buffer, key, 32, newest=1 + jrp.size(buffer) // 2, uniform=True)
    where = jrp.locate(buffer, first)
    later = jrp.shift(buffer, first, where.remaining // 2, clip=True)
    index = jrp.shift(buffer, later, -1).where(where.finished, first)
    batch = jrp.transitions(buffer, index, n_step=where.step[0], max_n_step=4, gamma=0.9)
    target = batch.target(batch.next_obs.reshape(32, -1).sum(1))
    buffer = jrp.update_rewards(buffer, batch.index, target)
    return jrp.update_priorities(buffer, index, jrp.priorities(buffer, index) / 2), target


def learned_rewards(buffer, inputs):
    """Samples a batch, and writes back rewards that do not depend on the rewards that it read."""
    transition, mask, key = inputs
    buffer = jrp.add(buffer, transition, mask=mask)
    batch = jrp.sample(buffer, key, 32, gamma=0.9)
    return jrp.update_rewards(buffer, batch.index, batch.next_obs.reshape(32, -1).sum(1)), batch


def reanalysis(ring, inputs):
    transition, mask, key = inputs
    ring = jrp.add(ring, transition, mask=mask)
    batch = jrp.sample(ring, key, 8)
    ring = jrp.update_items(ring, batch.index, {"reward": batch.data.reward / 2})
    ring, (batch, other) = jrp.finish_reads(ring, (batch, jrp.sample(ring, key, 4)))
    return jrp.update_items(ring, other.index, {"obs": other.data.next_obs}), (batch, other)


def queue_step(ring, inputs):
    transition, mask, _ = inputs
    ring, taken = jrp.pop(ring, 2)
    ring, accepted = jrp.push(ring, transition, mask=mask)
    return ring, (taken, accepted, jrp.sample(ring, inputs[2], 8))


def ring_windows(ring, inputs):
    transition, mask, key = inputs
    ring, taken = jrp.pop(ring, 2)
    ring, _ = jrp.push(ring, batched(transition, 3), count=3, mask=batched(mask, 3))
    window = jrp.sequences(ring, jrp.draw(ring, key, 8), 6, burn_in=2)
    ring = jrp.update_priorities(ring, window.start, window.data.reward.sum(0))
    return jrp.update_items(ring, window.index, {"obs": window.data.next_obs}), (taken, window)


def prepare(cycle, transformations, capacity, options, init=jrp.init, example=EXAMPLE):
    """Returns `cycle` jitted with a donated buffer, an abstract buffer, and inputs for one call.

    `transformations` is a string that says whether to wrap `cycle` in "scan", "vmap" or both.
    """
    buffer = jax.eval_shape(lambda: init(example, capacity, **options))
    inputs = *batched((example, jnp.array(True)), options["num_envs"]), KEY
    if "scan" in transformations:
        inputs, cycle = batched(inputs, 5), functools.partial(jax.lax.scan, cycle)
    if "vmap" in transformations:
        buffer = jax.eval_shape(lambda b: batched(b, 3), buffer)
        inputs, cycle = batched(inputs, 3), jax.vmap(cycle)
    return jax.jit(cycle, donate_argnums=0), buffer, inputs


@pytest.mark.parametrize("transformations", ["alone", "scan", "vmap", "vmap of scan"])
@pytest.mark.parametrize(
    ("cycle", "options"),
    [
        (add_then_sample, PLAIN),
        (add_then_sample, STACKED),
        (usual_step, PRIORITIZED),
        (usual_step, PRIORITIZED | {"num_envs": None}),
    ],
    ids=["plain", "stacked", "prioritized", "one environment"],
)
@pytest.mark.gate_cases(0, 6, 11, 13)  # each buffer once, and each transformation once
def test_temporary_memory_is_flat_in_capacity(cycle, options, transformations):
    small, large = (prepare(cycle, transformations, n, options) for n in (2**14, 2**20))
    assert temporary_bytes(*large) <= temporary_bytes(*small) + 1024
    jrp.testing.assert_in_place(*large)


@pytest.mark.parametrize(
    ("transformations", "options"),
    [("alone", ONE_ENV), ("vmap of scan", EVERYTHING)],
    ids=["one environment", "vmap of scan"],
)
@pytest.mark.parametrize(
    "cycle", [add_twice_then_sample, extend_then_sample, two_updates, sample_add_update]
)
@pytest.mark.gate_cases(2, 7)
def test_other_orders_of_reads_and_writes_run_in_place(cycle, transformations, options):
    prepared = prepare(cycle, transformations, 2**24, options)
    jrp.testing.assert_in_place(*prepared)
    assert temporary_bytes(*prepared) < 2**21  # far less than any of the buffer's large arrays


@pytest.mark.parametrize(("transformations", "num_envs"), [("alone", None), ("vmap of scan", 4)])
@pytest.mark.parametrize(
    ("cycle", "options", "init"),
    [
        (recurrent_step, EVERYTHING | {"starts": FULL_WINDOWS}, jrp.init),
        (queue_step, PRIORITIZED, jrp.init_ring),
        (goals_epochs_and_mixing, EVERYTHING, jrp.init),
        (recurrent_step, EVERYTHING | {"starts": PERIODIC}, jrp.init),
    ],
    ids=["sequences", "queue", "goals, epochs and mixing", "sequences within episodes"],
)
@pytest.mark.gate_cases(0, 3)
def test_other_samplers_and_views_run_in_place(cycle, options, init, transformations, num_envs):
    prepared = prepare(cycle, transformations, 2**24, options | {"num_envs": num_envs}, init)
    jrp.testing.assert_in_place(*prepared)
    assert temporary_bytes(*prepared) < 2**21


REWRITES = [
    pytest.param(moving_along_episodes, WHOLE_EPISODES, jrp.init, id="episodes"),
    pytest.param(learned_rewards, PLAIN, jrp.init, id="rewards"),
    pytest.param(learned_rewards, PLAIN | DIFFERENTIABLE, jrp.init, id="differentiable"),
    pytest.param(reanalysis, PRIORITIZED, jrp.init_ring, id="items"),
    pytest.param(ring_windows, PRIORITIZED | {"starts": RING_WINDOWS}, jrp.init_ring, id="windows"),
]


@pytest.mark.parametrize(("transformations", "num_envs"), [("alone", None), ("vmap of scan", 4)])
@pytest.mark.parametrize(("cycle", "options", "init"), REWRITES)
@pytest.mark.gate_cases(2)
def test_updating_sampled_rows_runs_in_place(cycle, options, init, transformations, num_envs):
    options = options | {"num_envs": num_envs}
    prepared = prepare(cycle, transformations, 2**24, options, init, DISCOUNTED)
    jrp.testing.assert_in_place(*prepared)
    assert temporary_bytes(*prepared) < 2**21


@pytest.mark.parametrize(
    ("transformations", "options"), [("alone", PLAIN), ("scan", STACKED)], ids=["plain", "frames"]
)
@pytest.mark.parametrize("cycle", [add_then_sample, sample_then_add])
@pytest.mark.gate_cases(1)
def test_large_observations_which_are_read_lazily(cycle, transformations, options):
    frame, options = jnp.zeros((36, 36), jnp.uint8), options | {"min_episode_length": 16}
    prepared = prepare(cycle, transformations, 2**20, options, example=step(frame, frame))
    jrp.testing.assert_in_place(*prepared)
    assert temporary_bytes(*prepared) < 2**21


@pytest.mark.parametrize("transformations", ["alone", "vmap of scan"])
def test_large_extras_and_items_are_read_before_they_are_written(transformations):
    def refresh_state(buffer, inputs):
        buffer, batch = add_then_sample(buffer, inputs)
        return jrp.update_extras(buffer, batch.index, batch.obs), 2 * batch.extras

    wide = jnp.zeros(512)
    example = step(wide, wide, extras=wide)
    for cycle, init in [(refresh_state, jrp.init), (queue_step, jrp.init_ring)]:
        jrp.testing.assert_in_place(*prepare(cycle, transformations, 2**18, PLAIN, init, example))


@pytest.mark.gate
def test_the_unused_fields_of_a_sequence_are_not_read_before_a_write():
    example = step(jnp.zeros(17), jnp.zeros(17), action=jnp.zeros(6))

    def without_actions(buffer):
        batch = jrp.sample_sequences(buffer, KEY, 8, 16)
        used = {"obs": example.obs + batch.obs.sum(), "reward": batch.reward.sum()}
        return jrp.add(buffer, example.replace(**used))

    def only_actions(buffer):
        drawn = jrp.draw(buffer, KEY, 8)
        action = jrp.sequences(buffer, drawn, 16, cross_episodes=True).action
        return jrp.update_rewards(buffer, drawn, jnp.ones(8)), action

    buffer = jax.eval_shape(lambda: jrp.init(example, 200_000))
    for cycle in (without_actions, only_actions):
        jrp.testing.assert_in_place(cycle, buffer, donate_argnums=0)


def test_finish_reads_changes_no_values():
    buffer = jrp.add(jrp.init(EXAMPLE, 64, **EVERYTHING), batched(EXAMPLE, 4))
    reads = sample(buffer, KEY), jnp.zeros(0), jnp.float32("inf"), 3
    chex.assert_trees_all_equal(jax.jit(jrp.finish_reads)(buffer, reads), (buffer, reads))
    assert jrp.finish_reads(buffer, reads)[0] is buffer
    assert jax.jit(jrp.finish_reads)(buffer, KEY)[1] == KEY
