"""The drop-in by itself: JAX's transformations, its deliberate differences, and bad input."""

import functools
import subprocess
import sys

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from jaxreplay.compat import flashbax as fbx
from jaxreplay.compat.flashbax.buffers.trajectory_buffer import TrajectoryBufferState
from tests.helpers import KEY
from tests.versions import temporary_bytes

ITEMS = fbx.make_prioritised_item_buffer(4, 1, 4, add_batches=True, priority_exponent=1)
WINDOWS = fbx.make_trajectory_buffer(2, 4, 3, 1, 3, max_length_time_axis=5)
QUEUE = fbx.make_trajectory_queue(5, 1, 3, 2)


def kinds(row_length):
    """Returns a buffer of each kind, whose `add` takes leaves of shape `[2, 3]`."""
    options = {"add_batch_size": 2, "max_length_time_axis": row_length}
    windows = options | {"sample_batch_size": 4, "min_length_time_axis": 0}
    return {
        "prioritised": fbx.make_prioritised_trajectory_buffer(
            **windows, sample_sequence_length=2, period=2
        ),
        "uniform": fbx.make_trajectory_buffer(**windows, sample_sequence_length=3, period=2),
        "queue": fbx.make_trajectory_queue(
            **options, add_sequence_length=3, sample_sequence_length=3
        ),
    }


def cycle(buffer, state, inputs):
    batch, key = inputs
    state = buffer.add(state, batch)
    if hasattr(buffer, "can_add"):
        return buffer.sample(state)
    sample = buffer.sample(state, key)
    if hasattr(buffer, "set_priorities"):
        priorities = jax.lax.collapse(sample.experience, 1).sum(1)
        state = buffer.set_priorities(state, sample.indices, priorities)
    return state, sample


def probabilities(state):
    sample = ITEMS.sample(state, KEY, batch_size=256)
    return dict(zip(sample.experience.tolist(), sample.probabilities.tolist(), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("kind", kinds(8))
def test_scan_vmap_and_pmap_give_what_a_loop_does(kind):
    buffer, count = kinds(8)[kind], min(jax.local_device_count(), 2)
    batches = np.arange(count * 30, dtype=np.int32).reshape(count, 5, 2, 3)
    keys = jax.random.split(KEY, (count, 5))

    def run(batches, keys):
        return jax.lax.scan(functools.partial(cycle, buffer), buffer.init(0), (batches, keys))

    state = buffer.init(0)
    for inputs in zip(batches[-1], keys[-1], strict=True):
        state, sample = cycle(buffer, state, inputs)
    for states, samples in [jax.jit(jax.vmap(run))(batches, keys), jax.pmap(run)(batches, keys)]:
        chex.assert_trees_all_close(jax.tree.map(lambda x: np.asarray(x)[-1, -1], samples), sample)
        np.testing.assert_array_equal(np.asarray(states.experience)[-1], state.experience)
        assert states.is_full.tolist() == [state.is_full] * count


def large_step(kind):
    buffer = kinds(2**20)[kind]
    state = jax.eval_shape(lambda: buffer.init(jnp.zeros(17)))
    inputs = jnp.zeros((5, 2, 3, 17)), jax.random.split(KEY, 5)
    run = functools.partial(jax.lax.scan, functools.partial(cycle, buffer))
    return jax.jit(run, donate_argnums=0), state, inputs


@pytest.mark.slow
@pytest.mark.parametrize("kind", kinds(8))
def test_a_donated_step_copies_nothing(kind):
    jrp.testing.assert_in_place(*large_step(kind))
    assert temporary_bytes(*large_step(kind)) < 2**20


def test_replace_jits_and_donates():
    buffer = WINDOWS.replace(add=jax.jit(WINDOWS.add, donate_argnums=0))
    empty = buffer.init(0)
    state = buffer.add(empty, np.arange(6).reshape(2, 3))
    assert {*map(tuple, buffer.sample(state, KEY, batch_size=64).experience.tolist())} == {
        (0, 1, 2),
        (3, 4, 5),
    }
    with pytest.raises(RuntimeError, match="donated"):
        buffer.can_sample(empty)


def test_indices_are_the_numbers_of_the_leaves():
    buffer = fbx.make_prioritised_item_buffer(8, 1, 6, add_batches=True)
    state = buffer.init(0)
    for first in (0, 8, 16):
        state = buffer.add(state, own := np.arange(first, first + 8))
        sample = buffer.sample(state, KEY)
        assert own[sample.indices].tolist() == sample.experience.tolist()


@pytest.mark.parametrize("added", [4, 2**31 - 4])
def test_a_late_update_goes_to_the_new_item_as_in_flashbax(added):
    state = ITEMS.add(ITEMS.init(0), np.arange(4)).replace(running_index=jnp.int32(added))
    state = ITEMS.add(ITEMS.add(state, np.arange(4, 8)), np.array([8]))
    state = ITEMS.set_priorities(state, [0], [5])
    assert probabilities(state) == {8: 0.625, 5: 0.125, 6: 0.125, 7: 0.125}


def test_a_new_item_gets_the_largest_priority_and_a_repeated_index_its_last():
    state = ITEMS.set_priorities(ITEMS.add(ITEMS.init(0), np.arange(2)), [0, 0], [1.9, 0.5])
    leaves = ITEMS.add(state, np.array([2])).sum_tree_state.nodes[-4:]
    assert leaves.tolist() == pytest.approx([0.5, 1, 1.9, 0])


def test_a_window_that_is_partly_overwritten_gets_no_priority():
    buffer = fbx.make_prioritised_trajectory_buffer(1, 32, 2, 1, 2, 4)
    state = buffer.add(buffer.add(buffer.init(0), np.arange(4)[None]), np.array([[4]]))
    state = buffer.set_priorities(state, [0], [100.0])
    assert {*map(tuple, buffer.sample(state, KEY).experience.tolist())} == {(1, 2), (2, 3), (3, 4)}


def test_a_prioritised_state_from_a_ring_gives_only_stored_windows():
    buffer = fbx.make_prioritised_trajectory_buffer(1, 32, 3, 1, 3, 8)

    def state_with(**options):
        ring = jrp.init_ring(0, 8, num_envs=1, priority=jrp.Prioritized(), **options)
        return type(buffer.init(0))(jrp.extend(ring, np.arange(1, 5)[:, None]))

    with pytest.raises(ValueError, match=r"Starts\(burn_in=2, period=1\)"):
        buffer.sample(state_with(), KEY)
    windows = buffer.sample(state_with(starts=jrp.Starts(burn_in=2, period=1)), KEY).experience
    assert {*map(tuple, windows.tolist())} == {(1, 2, 3), (2, 3, 4)}


def test_a_ring_with_uneven_environments_raises():
    ring = jrp.add(jrp.init_ring(0, 4, num_envs=2), np.array([1, 2]), mask=np.array([True, False]))
    with pytest.raises(ValueError, match="equally many steps"):
        TrajectoryBufferState(ring)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_gradients_flow_from_a_sample_to_the_added_steps(dtype):
    def total(value):
        state = WINDOWS.add(WINDOWS.init(value), jnp.full((2, 3), value))
        return WINDOWS.sample(state, KEY).experience.sum()

    assert jax.grad(total)(dtype(1)) == 12


def test_bad_priorities_and_indices_change_nothing():
    state = ITEMS.add(ITEMS.init(0), np.arange(2))
    state = ITEMS.set_priorities(state, [0, 1, 2, -1], [np.nan, np.inf, 0.5, 0.5])
    assert probabilities(ITEMS.add(state, np.array([2, 3]))) == dict.fromkeys(range(4), 0.25)
    assert jrp.stats(state.ring).refused == 2


def test_sampling_too_early_gives_zeros():
    state = WINDOWS.add(WINDOWS.init(0), np.ones((2, 2), int))
    assert not WINDOWS.sample(state, KEY).experience.any()
    sample = ITEMS.sample(ITEMS.init(0), KEY)
    assert (sample.indices.tolist(), sample.probabilities.tolist()) == ([-1] * 4, [0] * 4)


def test_a_full_queue_loses_nothing_that_it_holds():
    state = QUEUE.init(0)
    for batch in ([[1, 2, 3]], [[4, 5, 6]]):
        state = QUEUE.add(state, np.array(batch))
    state, first = QUEUE.sample(state)
    state, second = QUEUE.sample(state)
    assert (first.experience.tolist(), second.experience.tolist()) == ([[1, 2]], [[3, 0]])
    assert state.read_index == state.write_index == 3


def test_a_state_goes_through_a_checkpoint_and_can_be_made_of_a_ring():
    state = ITEMS.set_priorities(ITEMS.add(ITEMS.init(0), np.arange(2)), [0], [3])
    restored = flax.serialization.from_bytes(ITEMS.init(0), flax.serialization.to_bytes(state))
    assert probabilities(ITEMS.add(restored, np.array([2, 3]))) == pytest.approx(
        {0: 0.3, 1: 0.1, 2: 0.3, 3: 0.3}
    )
    ring = jrp.extend(jrp.init_ring(0, 10, num_envs=2), np.array([[1, 11], [2, 12]]))
    state = WINDOWS.add(TrajectoryBufferState(ring), np.array([[3], [13]]))
    assert state.experience.tolist() == [[1, 2, 3, 0, 0], [11, 12, 13, 0, 0]]


def mixed(buffers, *args):
    return fbx.make_mixer(buffers, *args).sample([x.init(0) for x in buffers], KEY)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda s: WINDOWS.add(s, np.zeros((3, 1), int)), ValueError, r"expected \(2, 1\)"),
        (lambda s: WINDOWS.add(s, np.zeros(2, int)), ValueError, r"\[batch, time\]"),
        (lambda s: WINDOWS.add(s, np.zeros((2, 1, 1), int)), ValueError, "batch has shape"),
        (lambda s: WINDOWS.add(s, np.zeros((2, 6), int)), ValueError, "holds only 5"),
        (lambda s: WINDOWS.add(s, np.zeros((2, 1))), TypeError, "dtype float32"),
        (lambda s: s.replace(index=0), TypeError, "has the fields"),
        (lambda s: TrajectoryBufferState(experience=s.experience), TypeError, "has the fields"),
        (lambda s: WINDOWS.sample(s.replace(experience=jnp.zeros(3)), KEY), ValueError, "two axes"),
        (lambda s: WINDOWS.sample({"ring": {}}, KEY), TypeError, "jaxreplay.upgrade"),
        (lambda _: WINDOWS.sample(jax.vmap(WINDOWS.init)(jnp.zeros(2)), KEY), ValueError, "vmap"),
        (lambda _: ITEMS.sample(kinds(8)["prioritised"].init(0), KEY), ValueError, "another"),
        (lambda s: ITEMS.sample(s, KEY), TypeError, "this buffer's init"),
        (lambda s: WINDOWS.sample(s, KEY, sequence_length=6), ValueError, "holds only 5"),
        (lambda _: ITEMS.set_priorities(ITEMS.init(0), [0, 1], [1]), ValueError, "priorities has"),
        (lambda _: ITEMS.set_priorities(ITEMS.init(0), [0.5], [1]), TypeError, "integers"),
        (lambda _: fbx.make_trajectory_buffer(1, 1, 1, 1, 1), ValueError, "max_size"),
        (lambda _: fbx.make_trajectory_buffer(2, 1, 3, 1, 1, 4), ValueError, "holds only 2"),
        (lambda _: fbx.make_prioritised_trajectory_buffer(1, 1, 4, 3, 1, 5), ValueError, "Rounded"),
        (lambda _: fbx.make_flat_buffer(8, 8, 1), ValueError, "at least 9"),
        (lambda _: fbx.make_item_buffer(2**30 + 1, 1, 1), ValueError, r"2\*\*30"),
        (lambda _: fbx.make_prioritised_item_buffer(4, 1, 1, priority_exponent=2), ValueError, "1"),
        (lambda _: mixed([WINDOWS] * 2, 10, [1, 1]), ValueError, "share of 5"),
        (lambda _: mixed([WINDOWS, ITEMS], 2, [1, 1]), ValueError, r"buffers\[1\] gives"),
        (lambda _: mixed([WINDOWS], 2, [1, 1]), ValueError, "2 proportions"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(WINDOWS.init(0))


@pytest.mark.slow
def test_it_is_imported_only_on_request_and_needs_neither_flashbax_nor_chex():
    hidden = "import sys; sys.modules.update(flashbax=None, chex=None)"
    unused = "import jaxreplay; assert 'jaxreplay.compat' not in sys.modules"
    code = f"{hidden}; {unused}; import jaxreplay.compat.flashbax"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_a_state_of_unknown_sequence_length_samples_any_leaf_as_flashbax_does():
    module = fbx.prioritised_trajectory_buffer
    state = module.prioritised_init(0, 1, 8, 1)
    state = module.prioritised_add(state, jnp.arange(1, 7)[None], 3, 1)
    state = module.set_priorities(state, jnp.array([5]), jnp.array([1e9]), 1.0)
    sample = module.prioritised_sample(state, jax.random.key(0), 1, 3, 1)
    assert (sample.indices.tolist(), sample.experience.tolist()) == ([5], [[6, 0, 0]])
