"""Tests that `load` returns exactly what `save` was given."""

import collections
from pathlib import Path
from typing import NamedTuple

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from jaxreplay.checkpoints.export import side_by_side
from tests import own_checkpoints
from tests.backend import limit_chunks
from tests.helpers import KEY, PLAIN, filled, path, pick, step
from tests.layouts import laid_out_for
from tests.scripts import Setup, recorded, stack
from tests.versions import enable_x64

PRIORITY = jrp.Prioritized(alpha=0.7, epsilon=0.1, floor=0.2)


class Pair(NamedTuple):
    left: np.ndarray
    right: np.ndarray


def reloaded(value, tmp_path, **options):
    jrp.save(tmp_path / "saved", value)
    return jrp.load(tmp_path / "saved", **options)


def observe_further_steps(buffer, steps, mask, old_index):
    """Adds more steps, and returns the samples, reads and statistics from before each add."""

    def one_step(buffer, x):
        batch = jrp.sample(buffer, KEY, 32, n_step=2, gamma=0.5)
        seen = batch, jrp.items(buffer, old_index), jrp.stats(buffer)
        if buffer._priorities is not None:
            buffer = jrp.update_priorities(buffer, pick_rows(batch.index), batch.reward[:2])
        return jrp.add(buffer, x[0], mask=x[1]), seen

    def pick_rows(index):
        return jax.tree.map(lambda leaf: leaf[:2], index)

    return jax.lax.scan(one_step, buffer, (steps, mask))[1]


@pytest.mark.parametrize(
    ("setup", "options"),
    [
        (Setup(10, 2, reward_shape=(2,)), {}),
        (Setup(54, 3, min_episode_length=9, stack=3), {"priority": PRIORITY}),
        (Setup(16, 2, 16, stack=2), {"priority": PRIORITY, "starts": jrp.Starts(2, period=2)}),
        (Setup(16, 2), {"starts": jrp.Starts(2, burn_in=1, cross_episodes=True, period=3)}),
    ],
    ids=["plain", "stacked and prioritized", "starts", "evenly spaced starts"],
)
@pytest.mark.slow
def test_a_loaded_buffer_continues_bit_for_bit_like_the_original(
    setup, options, tmp_path, monkeypatch
):
    limit_chunks(monkeypatch, size=2048)
    steps, mask, _ = recorded(setup, seed=1, steps=70)
    priority = (
        np.random.default_rng(0).random((45, setup.num_envs)) * 5 if "priority" in options else None
    )
    run, time = jax.jit(observe_further_steps), np.arange(45)[:, None]
    for added, cleared in [(0, False), (3, False), (45, False), (45, True)]:
        before = mask[:45] & (time >= 45 - added)
        buffer = jrp.extend(
            setup.buffer(**options), pick(steps, np.s_[:45]), mask=before, priority=priority
        )
        later = *pick((steps, mask), np.s_[45:]), jrp.peek(buffer).index
        buffer = jrp.clear(buffer) if cleared else buffer
        chex.assert_trees_all_equal(run(reloaded(buffer, tmp_path), *later), run(buffer, *later))


@pytest.mark.parametrize(("adds", "size"), [(2, 2), (4, 4), (6, 4)])
def test_a_loaded_buffer_has_the_saved_capacity_and_size(adds, size, tmp_path):
    loaded = reloaded(filled(path(0, adds), capacity=4), tmp_path)
    assert (loaded.capacity, jrp.size(loaded), loaded.num_envs) == (4, size, None)
    assert jrp.size(jrp.add(loaded, step(adds, adds + 1), donate=True)) == min(adds + 1, 4)


@pytest.mark.parametrize("layout", ["cpu", pytest.param("tpu", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_vmapped_buffers_keep_their_own_options(layout, tmp_path):
    setup = Setup(12, 2, stack=2)
    data = stack([stack([recorded(setup, 3 * a + b, 9)[:2] for b in range(3)]) for a in range(2)])

    def agent(alpha, data):
        buffer = setup.buffer(priority=jrp.Prioritized(alpha))
        return jrp.extend(buffer, data[0], mask=data[1], priority=data[0].action)

    def use(buffer, data):
        buffer = jrp.add(buffer, jax.tree.map(lambda leaf: leaf[0], data[0]))
        return jrp.sample(buffer, KEY, 16), jrp.stats(buffer)

    with laid_out_for(layout):
        buffers = jax.vmap(jax.vmap(agent))(np.linspace(0, 1, 6).reshape(2, 3), data)
        loaded = reloaded(buffers, tmp_path)
    use = jax.jit(jax.vmap(jax.vmap(use)))
    chex.assert_trees_all_equal(use(loaded, data), use(buffers, data))


@pytest.mark.parametrize("layout", ["cpu", "tpu"])
def test_the_limit_on_saving_vmapped_rings_counts_slots_and_not_elements(layout):
    def joined(members):
        make = jax.vmap(lambda: jrp.init_ring(np.zeros(17), 2**22), axis_size=members)
        with laid_out_for(layout):
            return jax.eval_shape(lambda: side_by_side(make()))

    assert max(max(leaf.shape) for leaf in jax.tree.leaves(joined(500))) < 2**31
    with pytest.raises(ValueError, match="Save them one by one"):
        joined(512)


def test_a_ring_of_any_plain_pytree_and_dtype_loads_exactly(tmp_path):
    item = {
        "naïve/key": [jnp.ones(2, jnp.bfloat16), (np.zeros((0, 3)), None, True)],
        "numbered": {2: np.complex64(1j), 1: np.float32("nan")},
        "ordered": collections.OrderedDict(z=np.int8(-3), a=jnp.ones((), jnp.float8_e4m3fn)),
        "step": step(1, 2),
    }
    ring = jrp.add(jrp.add(jrp.init_ring(item, 3, priority=PLAIN), item), item, priority=3)
    loaded = reloaded(ring, tmp_path)
    assert jax.tree.structure(loaded) == jax.tree.structure(ring)
    for came, expected in zip(*map(jax.tree.leaves, (loaded, ring)), strict=True):
        assert (came.dtype, came.shape, came.tobytes()) == (
            expected.dtype,
            expected.shape,
            expected.tobytes(),
        )


def test_a_ring_of_prng_keys_loads_exactly(tmp_path):
    keys = jax.random.split(KEY, 3)
    ring = reloaded(jrp.extend(jrp.init_ring(KEY, 3), keys), tmp_path)
    assert (jrp.peek(ring).data == keys).all()


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.slow
def test_a_normalizer_loads_exactly(stacked, tmp_path):
    def seen(rows):
        normalizer = jrp.Normalizer.init({"x": np.zeros(2)}, epsilon=0.5).update({"x": rows})
        for _ in range(30):
            normalizer = normalizer.merge(normalizer)
        return normalizer.update({"x": rows[:3]})

    rows = 1e4 + jax.random.normal(KEY, (2, 7, 2))
    normalizer = jax.vmap(seen)(rows) if stacked else seen(rows[0])
    chex.assert_trees_all_equal(reloaded(normalizer, tmp_path), normalizer, strict=True)


def test_like_restores_the_users_classes_and_must_match_the_checkpoint(tmp_path):
    def make(capacity=4, right=np.int16, **options):
        return jrp.init(step(0, 1, extras=Pair(np.zeros(2), right(0))), capacity, **options)

    buffer = jrp.add(make(), step(0, 1, extras=Pair(np.ones(2), 5)))
    with pytest.raises(ValueError, match=r"holds a Pair.*like="):
        reloaded(buffer, tmp_path)
    chex.assert_trees_all_equal(jrp.load(tmp_path / "saved", like=jax.eval_shape(make)), buffer)
    for like, message in [
        (make(8), "capacity is 4 in the checkpoint, but 8 in like"),
        (make(right=np.int32), r"example/extras/right is int16 .* but int32"),
        (make(priority=PLAIN), "prioritized is False"),
        (make(frame_stack=jrp.FrameStack(2), min_episode_length=1), "frame_stack is None"),
        (jrp.init_ring(0, 4), "the kind is buffer"),
    ]:
        with pytest.raises(ValueError, match=message):
            jrp.load(tmp_path / "saved", like=like)


@pytest.mark.slow
def test_64_bit_data_loads_with_x64_and_raises_without(tmp_path):
    with enable_x64():
        buffer = filled([step(2**40, 2**40 + 1, reward=0.1)], priority=PLAIN)
        chex.assert_trees_all_equal(reloaded(buffer, tmp_path), buffer, strict=True)
    with pytest.raises(ValueError, match=r"int64.*jax_enable_x64"):
        jrp.load(tmp_path / "saved")


def test_checkpoints_in_format_version_1_still_load():
    """Never change or regenerate the files in `format-1`, since every release must read them."""
    folder = Path(__file__).parents[1] / "migrations" / "format-1"
    buffer = jrp.load(folder / "buffer")
    assert (buffer.capacity, buffer.num_envs) == (8, 2)
    stored = jrp.peek(buffer)
    assert stored.data.obs["frame"].T.tolist() == [[2, 3, 4, 5], [12, 13, 14, 15]]
    assert stored.data.terminated.T.tolist() == [[False, True, False, False], [False] * 4]
    assert stored.data.extras[0].tolist() == [[0.5 * t, 0.5 * t + 5] for t in range(2, 6)]
    batch = jrp.transitions(buffer, stored.index, n_step=2, gamma=0.5)
    assert batch.obs["frame"][:, 0].tolist() == [[1, 2], [2, 3], [0, 4], [4, 5]]
    assert batch.reward[:, 0].tolist() == [3.5, 3, 6.5, 5]
    drawn = jrp.sample(buffer, KEY, 200)
    np.testing.assert_allclose(drawn.probability * 45, drawn.action, rtol=1e-6)
    assert set(drawn.action.tolist()) == {2, 4, 12, 13, 14}
    assert jrp.stats(buffer).overwritten == 4

    assert jrp.pop(jrp.load(folder / "ring"), 3)[1].data["x"].tolist() == [2, 3, 4]
    normalizers = jrp.load(folder / "normalizers")
    assert (normalizers.mean.tolist(), normalizers.std.tolist()) == ([2, 20], [1, 10])


@pytest.mark.slow
def test_flax_and_orbax_restore_a_buffer_inside_a_users_state(tmp_path):
    def make(capacity=20, **options):
        options = {"priority": PLAIN, "starts": jrp.Starts(2), **options}
        return {
            "buffer": jrp.init(step(0, 1), capacity, **options),
            "ring": jrp.init_ring(0, 4, priority=PLAIN),
            "normalizer": jrp.Normalizer.init(0.0),
        }

    state = make()
    state["buffer"] = jrp.extend(state["buffer"], stack(path(0, 5)))
    data = flax.serialization.to_bytes(state)
    own_checkpoints.save(tmp_path / "own", state)
    for restore in (
        lambda like: flax.serialization.from_bytes(like, data),
        lambda like: own_checkpoints.restore(tmp_path / "own", like),
    ):
        restored = restore(make())
        chex.assert_trees_all_equal(restored, state)
        assert jrp.size(jrp.add(restored["buffer"], step(5, 6))) == 6
        for other in (make(21), make(starts=jrp.Starts(3))):
            # An old Orbax's error names the key inside `_layout`, instead of `_layout` itself.
            with pytest.raises(ValueError, match=r"_layout|v1_envs1_room"):
                restore(other)


def test_the_sharding_of_an_ordinary_array_stands_for_its_device(tmp_path):
    device = jax.devices("cpu")[1]
    sharding = jax.device_put(0, device).sharding
    ring = jrp.add(jrp.init_ring(0, 2, device=sharding), 7)
    jrp.save(tmp_path, ring)
    loaded = jrp.load(tmp_path, device=sharding)
    assert jrp.peek(loaded).data.tolist() == [7, 0]
    others = (
        jrp.init(jrp.Transition(0, 0, 0.0, False, False, 0), 2, device=sharding),
        jrp.init_pool(0, 2, evict=jrp.Reservoir(), device=sharding),
        jrp.resize(jrp.init_ring(0, 2), device=sharding),
    )
    assert all(leaf.devices() == {device} for leaf in jax.tree.leaves((ring, loaded, others)))
