"""Programs read, replace, construct, subclass and pickle the drop-in's states."""

import functools
import pickle
import subprocess
import sys

import chex
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from jaxreplay.compat import flashbax as fbx
from jaxreplay.compat.flashbax.buffers import sum_tree
from jaxreplay.compat.flashbax.buffers.prioritised_trajectory_buffer import (
    PrioritisedTrajectoryBufferState,
)
from jaxreplay.compat.flashbax.buffers.trajectory_buffer import (
    TrajectoryBufferSample,
    TrajectoryBufferState,
)
from tests.helpers import KEY
from tests.versions import rewrites_bfloat16_arrays

ITEMS = fbx.make_item_buffer(8, 1, 8, add_batches=True)
PRIORITISED = fbx.make_prioritised_item_buffer(8, 1, 8, add_batches=True, priority_exponent=1)


def one_to_five(buffer=ITEMS):
    return buffer.add(buffer.init(0), np.arange(1, 6))


def drawn(state, buffer=ITEMS):
    found = buffer.sample(state, KEY, batch_size=128).experience
    return {*jax.tree.leaves(found)[0].tolist()}


def test_replaced_experience_is_sampled():
    state = one_to_five()
    assert drawn(state.replace(experience=state.experience * 2)) == {2, 4, 6, 8, 10}


def test_assigning_into_the_experience_changes_the_state():
    state = ITEMS.add(ITEMS.init({"r": 0}), {"r": np.ones(5, int)})
    state.experience["r"] = state.experience["r"] * 10
    assert drawn(state) == {10}


def test_a_constructed_state_has_the_size_of_its_arrays():
    state = TrajectoryBufferState(experience=jnp.arange(12)[None], current_index=0, is_full=True)
    assert drawn(state) == {*range(12)}
    assert drawn(ITEMS.add(state, np.array([20, 21]))) == {*range(2, 12), 20, 21}


def test_setting_the_index_back_forgets_steps():
    assert drawn(one_to_five().replace(current_index=jnp.int32(2))) == {1, 2}


def test_a_state_is_a_mapping_of_flashbaxs_fields():
    state = one_to_five()
    assert [*state] == ["experience", "current_index", "is_full"]
    assert drawn({**state}) == drawn(TrajectoryBufferState(**state)) == {1, 2, 3, 4, 5}
    sample = ITEMS.sample(state, KEY)
    assert sample["experience"] is sample.experience


@chex.dataclass(frozen=True)
class ChexState(TrajectoryBufferState):
    episodes: jax.Array


@flax.struct.dataclass
class FlaxState(TrajectoryBufferState):
    episodes: jax.Array


class UndecoratedState(TrajectoryBufferState):
    episodes: jax.Array


@pytest.mark.parametrize("kind", [ChexState, FlaxState, UndecoratedState])
def test_a_subclass_keeps_its_class_and_fields_through_a_scan(kind):
    state = kind(**ITEMS.init(0), episodes=jnp.int32(7))
    state, _ = jax.lax.scan(
        lambda s, x: (ITEMS.add(s, x), None), state, jnp.array([[1, 2], [3, 4]])
    )
    assert (type(state), state.episodes, drawn(state)) == (kind, 7, {1, 2, 3, 4})


def test_a_sample_can_be_subclassed():
    @chex.dataclass(frozen=True)
    class Weighted(TrajectoryBufferSample):
        weight: jax.Array

    doubled = jax.tree.map(lambda x: 2 * x, Weighted(experience=jnp.int32(1), weight=jnp.int32(3)))
    assert (doubled.experience, doubled.weight) == (2, 6)


def test_a_constructed_prioritised_state_goes_through_a_scan():
    state = PrioritisedTrajectoryBufferState(**PRIORITISED.init(0))
    state, _ = jax.lax.scan(lambda s, x: (PRIORITISED.add(s, x), None), state, jnp.array([[1, 2]]))
    assert drawn(state, PRIORITISED) == {1, 2}


def test_states_that_are_built_by_hand_do_not_affect_ordinary_ones():
    buffer = fbx.make_prioritised_trajectory_buffer(1, 4, 3, 1, 3, 8)
    state, same = buffer.init(0), jax.jit(lambda state: state)
    by_hand = PrioritisedTrajectoryBufferState(**{**state, "sum_tree_state": sum_tree.init(8)})
    jax.lax.scan(lambda s, x: (buffer.add(s, x), None), same(by_hand), jnp.ones((2, 1, 3), int))
    assert jax.tree.structure(same(state).ring) == jax.tree.structure(state.ring)
    for reset in (type(state)(**state), state.replace(sum_tree_state=sum_tree.init(8))):
        assert jax.tree.structure(reset) == jax.tree.structure(state)


def test_a_change_to_the_sum_tree_is_sampled():
    state = one_to_five(PRIORITISED)
    tree = sum_tree.set_batch_scan(state.sum_tree_state, jnp.arange(3), jnp.zeros(3))
    assert drawn(state.replace(sum_tree_state=tree), PRIORITISED) == {4, 5}


@pytest.mark.parametrize("buffer", [ITEMS, PRIORITISED, fbx.make_trajectory_queue(4, 1, 1, 1)])
def test_can_sample_takes_a_stack_of_states(buffer):
    assert buffer.can_sample(jax.vmap(buffer.init)(jnp.zeros(2))).tolist() == [False, False]


@pytest.mark.parametrize(
    "buffer",
    [
        fbx.make_trajectory_buffer(1, 4, 2, 1, 2, 8),
        fbx.make_prioritised_trajectory_buffer(1, 4, 2, 1, 2, 8),
        fbx.make_trajectory_queue(8, 1, 2, 2),
    ],
    ids=lambda buffer: type(buffer).__name__,
)
def test_buffers_and_states_pickle(buffer):
    state, batch = buffer.add(buffer.init(0), np.array([[1, 2]])), np.array([[3, 4]])
    copy, copied_state = pickle.loads(pickle.dumps((buffer, state)))
    chex.assert_trees_all_equal(copy.add(copied_state, batch), buffer.add(state, batch))


def test_a_ring_can_be_changed_and_put_back():
    state = PRIORITISED.add(one_to_five(PRIORITISED), np.arange(6, 12))
    early = PRIORITISED.sample(state, KEY)
    index = jrp.peek(state.ring).index
    ring = jrp.update_items(state.ring, index, -jrp.peek(state.ring).data)
    state = state.replace(ring=ring)
    assert drawn(state, PRIORITISED) == {*range(-11, -3)}
    only_seven = np.asarray(early.experience == 7, np.float32)
    assert drawn(PRIORITISED.set_priorities(state, early.indices, only_seven), PRIORITISED) == {-7}


@pytest.mark.slow
@pytest.mark.parametrize(
    "dtype", [jnp.float32, pytest.param(jnp.bfloat16, marks=rewrites_bfloat16_arrays), jnp.bool_]
)
def test_reading_and_writing_the_experience_in_a_scan_copies_nothing(dtype):
    buffer = fbx.make_flat_buffer(2**20, 1, 4, add_batch_size=2)

    def step(state, batch):
        state = buffer.add(state, batch)
        return state, state.experience[:, state.current_index - 1]

    run = jax.jit(functools.partial(jax.lax.scan, step), donate_argnums=0)
    state = jax.eval_shape(lambda: buffer.init(jnp.zeros(17, dtype)))
    jrp.testing.assert_in_place(run, state, jnp.zeros((5, 2, 17), dtype))


def test_bfloat16_steps_wrap_around_and_a_full_queue_keeps_its_steps():
    steps = jnp.arange(1, 7, dtype=jnp.bfloat16).reshape(2, 3)
    buffer = fbx.make_trajectory_buffer(2, 1, 1, 1, 1, max_length_time_axis=4)
    state = buffer.add(buffer.add(buffer.init(steps[0, 0]), steps), -steps)
    assert state.experience.tolist() == [[-2, -3, 3, -1], [-5, -6, 6, -4]]
    queue = fbx.make_trajectory_queue(4, 2, 3, 1)
    state = queue.add(queue.add(queue.init(steps[0, 0]), steps), -steps)
    assert state.experience.tolist() == [[1, 2, 3, 0], [4, 5, 6, 0]]


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


@pytest.mark.slow
def test_install_as_flashbax_covers_every_module():
    run = run_python(
        "from jaxreplay.compat import flashbax as fbx\n"
        "fbx.install_as_flashbax()\n"
        "fbx.install_as_flashbax()\n"
        "import flashbax.buffers.sum_tree, flashbax.utils\n"
        "from flashbax.vault import Vault\n"
        "assert flashbax is fbx and Vault is fbx.vault.Vault\n"
    )
    assert run.returncode == 0, run.stderr


def test_install_as_flashbax_raises_after_the_real_one_was_imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "flashbax", chex)
    with pytest.raises(RuntimeError, match="already been imported"):
        fbx.install_as_flashbax()
