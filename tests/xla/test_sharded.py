"""Tests a sharded buffer against the Python reference model and an unsharded buffer."""

import copy
import pickle
import re

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxreplay as jrp
from tests.helpers import KEY, PLAIN, assert_frequencies, over, pick, step
from tests.scripts import IN_THE_LOG, Setup, recorded
from tests.versions import needs_shards, shard_map

pytestmark = [pytest.mark.slow, needs_shards]

ENVS, REPLICATED = PartitionSpec("envs"), PartitionSpec()
SETUP = Setup(64, 8, min_episode_length=4, stack=2)
STEPS, MASK, MODEL = recorded(SETUP, seed=0, steps=20)


def filled(device):
    buffer = SETUP.buffer(priority=PLAIN, device=device)
    return jrp.extend(buffer, STEPS, mask=MASK, priority=1 + STEPS.action)


def uneven(sizes, priority=None):
    """Returns a sharded ring with `sizes[i]` items in shard i, and the items' scaled priorities.

    Each shard has one environment. The item with the value `100 * env + t` has priority
    `1 + t % 3`.
    """
    t, env = np.indices((100, len(sizes)))
    ring = jrp.init_ring(0, t.size, num_envs=len(sizes), priority=priority, device=over(len(sizes)))
    scaled_priorities = (t < np.array(sizes)) * (1 + t % 3 if priority else 1)
    ring = jrp.extend(
        ring, 100 * env + t, mask=scaled_priorities > 0, priority=priority and scaled_priorities
    )
    return ring, scaled_priorities.T


def train_step(buffer, transition, key, **axis):
    buffer = jrp.add(buffer, transition)
    batch = jrp.sample(buffer, key, 64, n_step=3, gamma=0.5, beta=0.5, **axis)
    window = jrp.sequences(buffer, batch.index, 3, burn_in=1)
    buffer = jrp.update_priorities(buffer, batch.index, 200 + batch.action)
    buffer = jrp.update_extras(buffer, window.index, window.extras)
    counts = jrp.size(buffer, **axis), jrp.can_sample(buffer, 40, **axis), jrp.stats(buffer).breaks
    return buffer, batch, window.obs, counts


@pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])
def test_every_function_agrees_with_one_device(explicit):
    sharded, single = filled(over(4, explicit)), filled(None)
    assert all(len(leaf.devices()) == 4 for leaf in jax.tree.leaves(sharded))
    chosen = jrp.draw(sharded, KEY, (2, 256), uniform=True)
    assert set(np.asarray(jrp.items(sharded, chosen).data.extras).ravel()) == MODEL.names()
    chosen = jax.device_get(chosen)

    def everything(buffer):
        final = jrp.future(buffer, KEY, chosen, strategy="final")
        reads = [
            jrp.transitions(buffer, chosen, n_step=3, gamma=0.5),
            jrp.sequences(buffer, chosen, 3, burn_in=1),
            jrp.relabel(buffer, KEY, chosen, IN_THE_LOG, share=1, goal=final),
            (jrp.stats(buffer), jrp.size(buffer), jrp.can_sample(buffer, 8, per_env=True)),
        ]
        buffer = jrp.update_extras(buffer, chosen, chosen.index._slot, donate=True)
        buffer = jrp.add(buffer, pick(STEPS, 0), mask=MASK[0], donate=True)
        return jax.device_get((reads, jrp.peek(buffer), jrp.size(jrp.clear(buffer))))

    chex.assert_trees_all_equal(everything(sharded), everything(single))


@pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])
def test_jit_and_shard_map_agree_and_devices_exchange_only_scalars(explicit):
    sharding = over(4, explicit)
    inside = shard_map(
        lambda *args: train_step(*args, axis_name="envs"),
        mesh=sharding.mesh,
        in_specs=(ENVS, ENVS, REPLICATED),
        out_specs=(ENVS, ENVS, PartitionSpec(None, "envs"), REPLICATED),
    )
    transition, results = jax.device_put(pick(STEPS, 0), sharding), []
    transition = transition.replace(reward=jnp.nan_to_num(transition.reward))
    for function in (train_step, inside):
        args = filled(sharding), transition, KEY
        compiled = jax.jit(function, donate_argnums=0).lower(*args).compile()
        text = compiled.as_text()
        assert not re.search(r" (all-gather|all-to-all|collective-permute)[a-z-]*\(", text)
        crossing = " ".join(re.findall(r"= (.*) all-reduce[a-z-]*\(", text))
        assert set(re.findall(r"\[(.*?)\]", crossing)) <= {"", "2", "4"}
        results.append(jax.device_get(compiled(*args)))
    chex.assert_trees_all_close(*results, rtol=1e-6)
    assert results[0][1].obs.shape == (64, 2, 2)


def test_a_huge_buffer_is_never_gathered_on_one_device_or_copied():
    sharding, example = over(4), step(np.zeros(17), np.zeros(17), extras=0)

    def make():
        return jrp.init(example, 2 * 10**9, num_envs=8, priority=PLAIN, device=sharding)

    making = jax.jit(make).lower().compile()
    shapes = jax.tree.map(
        lambda leaf, placed: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=placed),
        jax.eval_shape(make),
        making.output_shardings,
    )
    memory = making.memory_analysis()
    whole = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))
    assert memory.output_size_in_bytes + memory.temp_size_in_bytes < 0.2501 * whole

    def sample_first(buffer, transition, key):
        buffer, early = jrp.finish_reads(buffer, jrp.sample(buffer, key, 8))
        return *train_step(buffer, transition, key), early

    transition = jax.tree.map(lambda leaf: np.stack([leaf] * 8), example)
    jrp.testing.assert_in_place(sample_first, shapes, transition, KEY, donate_argnums=0)


@pytest.mark.parametrize("priority", [None, PLAIN], ids=["uniform", "prioritized"])
@pytest.mark.parametrize("sizes", [(90, 10), (30, 0, 5, 100)])
def test_importance_weights_correct_for_uneven_shards(sizes, priority):
    ring, scaled_priorities = uneven(sizes, priority)
    real = (
        scaled_priorities / np.maximum(scaled_priorities.sum(1, keepdims=True), 1) / len(sizes)
    ).ravel()
    wanted = (scaled_priorities / scaled_priorities.sum()).ravel()
    read = jax.device_get(jrp.sample(ring, KEY, (2000, 20), normalize=False, beta=0.5))
    drawn = read.data[read.valid]
    assert_frequencies(np.bincount(drawn, minlength=real.size), real)
    np.testing.assert_allclose(read.probability[read.valid], real[drawn], rtol=1e-5)
    weight = wanted[drawn] / real[drawn] * (sum(sizes) * wanted[drawn]) ** -0.5
    np.testing.assert_allclose(read.weight[read.valid], weight, rtol=1e-5)
    assert not read.weight[~read.valid].any()
    normalized = jrp.draw(ring, KEY, (2000, 20), beta=0.5).weight
    np.testing.assert_allclose(normalized, read.weight / read.weight.max(), rtol=1e-5)

    read = jax.device_get(jrp.sample(ring, KEY, (2000, 20), normalize=False))
    np.testing.assert_allclose(
        (read.weight * read.data).mean(), np.flatnonzero(scaled_priorities).mean(), 0.01
    )


def test_shards_draw_independently():
    rows = np.asarray(jrp.sample(uneven((5, 5))[0], KEY, (5000, 2)).data) % 100
    assert_frequencies(np.bincount(rows @ [5, 1]), np.ones(25))


def test_vmapped_rings_act_as_shards_when_given_an_axis_name():
    def shard(size):
        ring = jrp.extend(jrp.init_ring(0, 9), np.arange(9), mask=jnp.arange(9) < size)
        return jrp.size(ring, axis_name="envs"), jrp.draw(ring, KEY, 4, axis_name="envs").weight

    size, weight = jax.vmap(shard, axis_name="envs")(np.array([8, 2]))
    assert (size.tolist(), weight.tolist()) == ([10, 10], [[1, 1], [0.25, 0.25]])


def test_new_transitions_get_the_largest_priority_of_any_shard():
    ring, _ = uneven((1, 1), PLAIN)
    ring = jrp.update_priorities(ring, jrp.draw(ring, KEY, 2), [7, 1])
    read = jax.device_get(jrp.sample(jrp.add(ring, [-1, -2]), KEY, 64))
    assert set(read.probability[read.data == -2]) == {7 / 8 / 2}


def test_a_row_on_the_wrong_shard_is_invalid_and_counted():
    ring, _ = uneven((3, 3), PLAIN)
    swapped = pick(jrp.draw(ring, KEY, 4).index, [0, 2, 1, 3])
    assert jrp.items(ring, swapped).valid.tolist() == [True, False, False, True]
    assert jrp.stats(jrp.update_priorities(ring, swapped, np.ones(4))).refused == 2


def test_epochs_splits_queues_and_mixing_work_on_a_sharded_ring():
    ring, scaled_priorities = uneven((9, 2))
    single = jrp.init_ring(0, 200, num_envs=2)
    single = jrp.extend(single, np.arange(200).reshape(2, 100).T, mask=scaled_priorities.T)

    def seen(ring, split):
        draws = [
            jrp.draw_epoch(ring, KEY, i, 4, split=split)
            for i in range(jrp.num_batches(ring, 4, split=split))
        ]
        reads = [jax.device_get(jrp.items(ring, each)) for each in draws]
        return sorted(x for read in reads for x in read.data[read.valid])

    assert seen(ring, None) == np.flatnonzero(scaled_priorities).tolist()
    side = jrp.validation_split(KEY, 0.4)[1]
    assert seen(ring, side) == seen(single, side)

    mixed, source = jrp.sample_mixed((ring, jrp.add(jrp.init_ring(0, 1), -1)), KEY, 8)
    assert np.bincount(source).tolist() == [4, 4]
    np.testing.assert_array_equal(np.asarray(mixed.data) == -1, source)
    ring, taken = jrp.pop(ring, 3)
    assert taken.data.tolist() == [[0, 100], [1, 101], [2, 0]]
    assert jrp.push(ring, [1, 2], mask=[True, False])[1].tolist() == [True, False]


@pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])
def test_normalizer_and_standardize_work_on_sharded_arrays(explicit):
    values = np.random.default_rng(0).normal(100, 1, (16, 3)).astype(np.float32)

    def statistics(values):
        normalizer = jrp.Normalizer.init(np.zeros(3)).update(values)
        return normalizer.std, normalizer.normalize(values), jrp.standardize(values)

    spread = jax.jit(statistics)(jax.device_put(values, over(4, explicit)))
    chex.assert_trees_all_close(jax.device_get(spread), statistics(values), atol=1e-5)


@pytest.mark.parametrize("count", [None, 2, 4])
def test_a_checkpoint_loads_onto_other_devices(count, tmp_path):
    saved = filled(over(4 if count != 4 else 2))
    jrp.save(tmp_path, saved)
    jrp.save(tmp_path, saved, wait=False).result()  # This reuses each device's files.
    device = count and over(count)
    loaded, expected = jrp.load(tmp_path, device=device), filled(device)

    def add_and_observe(buffer):
        buffer = jrp.add(buffer, pick(STEPS, 0), mask=MASK[0], donate=True)
        return jrp.peek(buffer), jrp.sample(buffer, KEY, 64), jrp.stats(buffer)

    assert jax.tree.structure(jrp.load(tmp_path, like=expected)) == jax.tree.structure(expected)
    chex.assert_trees_all_equal(add_and_observe(loaded), add_and_observe(expected))


def test_a_sharded_buffer_is_unpickled_on_one_device():
    def make(device):
        buffer = SETUP.buffer(priority=PLAIN, starts=jrp.Starts(2), device=device)
        return jrp.extend(buffer, STEPS, mask=MASK, priority=1 + STEPS.action)

    sharded, single = make(over(4)), make(None)
    unpickled = pickle.loads(pickle.dumps(sharded))
    chex.assert_trees_all_equal(unpickled, single)
    batch = jax.device_get(jrp.sample(sharded, KEY, 64))
    np.testing.assert_array_equal(jrp.transitions(unpickled, batch.index).obs, batch.obs)
    spread_again = jrp.upgrade(flax.serialization.to_state_dict(unpickled), like=sharded)
    for each in (spread_again, copy.copy(sharded), copy.deepcopy(sharded)):
        chex.assert_trees_all_equal(jax.device_get(jrp.sample(each, KEY, 64)), batch)


def test_pickling_a_buffer_too_large_for_one_device_raises():
    huge = jax.eval_shape(lambda: jrp.init(step(0, 0), 2 * 10**9, num_envs=8, device=over(4)))
    with pytest.raises(ValueError, match=r"Use jaxreplay\.save"):
        pickle.dumps(huge)


def test_pinned_host_memory_is_rejected(tmp_path):
    if all(memory.kind != "pinned_host" for memory in jax.devices()[0].addressable_memories()):
        pytest.skip("This version of JAX has no pinned host memory on a CPU.")
    pinned = over(2).with_memory_kind("pinned_host")
    jrp.save(tmp_path, jrp.Normalizer.init(0.0))
    for call in (
        lambda: jrp.init(step(0, 0), 8, num_envs=2, device=pinned),
        lambda: jrp.init_ring(0, 8, num_envs=2, device=pinned),
        lambda: jrp.load(tmp_path, device=pinned),
    ):
        with pytest.raises(ValueError, match=r"memory_kind='pinned_host'.*jax.devices\('cpu'\)"):
            call()


def test_vmapped_rings_sharded_on_their_vmapped_axis_load_onto_fewer_devices(tmp_path):
    rings = jax.vmap(lambda x: jrp.add(jrp.init_ring(0, 2), x))(np.arange(4))
    jrp.save(tmp_path, jax.device_put(rings, over(4)))
    loaded = jrp.load(tmp_path, device=over(2))
    assert len(loaded._streams.size.devices()) == 2
    chex.assert_trees_all_equal(jax.device_get(loaded), jax.device_get(rings))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: jrp.init_ring(0, 8, num_envs=6, device=over(4)),
            ValueError,
            "num_envs is 6.*4 shards",
        ),
        (lambda: jrp.init_ring(0, 8, device=over(4)), ValueError, "needs num_envs"),
        (lambda: jrp.init_ring(0, 2**31, num_envs=4, device=over(4)), ValueError, "limit"),
        (lambda: jrp.init_ring(0, 8, device="cpu"), TypeError, "jax.Device"),
        (
            lambda: jrp.init_ring(0, 8, device=NamedSharding(over(4).mesh, REPLICATED)),
            ValueError,
            "mesh axis",
        ),
        (lambda: jrp.sample(uneven((1, 1))[0], KEY, 3), ValueError, "multiple of 2"),
        (
            lambda: jrp.size(uneven((1, 1))[0], axis_name="x"),
            ValueError,
            "sharded over the axis 'envs'",
        ),
        (
            lambda: jrp.items(r := uneven((1, 1))[0], pick(jrp.draw(r, KEY, 2), 0)),
            ValueError,
            "2 shards",
        ),
    ],
)
def test_bad_sharding_arguments_raise(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("envs_per_shard", [34, 65])
def test_a_shard_with_many_environments_samples_each_of_its_items(envs_per_shard):
    items = np.arange(2 * 2 * envs_per_shard).reshape(2, -1)
    ring = jrp.init_ring(0, items.size, num_envs=items.shape[1], device=over(2))
    ring = jrp.extend(ring, items, mask=items % 3 > 0)
    batch = jrp.sample(ring, KEY, 4096)
    assert batch.valid.all() and set(batch.data.tolist()) == set(items[items % 3 > 0].tolist())
