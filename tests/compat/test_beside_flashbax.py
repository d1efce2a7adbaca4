"""The drop-in and the real flashbax are given the same adds, and must sample the same."""

import functools
import importlib
import inspect
import warnings
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st

from jaxreplay.compat import flashbax as fbx
from tests.helpers import KEY, assert_frequencies
from tests.versions import enable_x64

pytestmark = pytest.mark.extras

DRAWS, BATCH = 1024, 4
EXAMPLE = {"name": jnp.int32(0), "obs": (jnp.zeros(2),)}


@pytest.fixture(scope="module")
def flashbax():
    """Returns flashbax, without the rounding of new priorities that it fixed after 0.1.3."""
    module = pytest.importorskip("flashbax.buffers.prioritised_trajectory_buffer")
    rounded = module._calculate_new_item_priorities

    def exact(tree, *args, **options):
        return [(x > 0) * tree.max_recorded_priority for x in rounded(tree, *args, **options)]

    with mock.patch.object(module, "_calculate_new_item_priorities", exact):
        yield importlib.import_module("flashbax")


@functools.cache
def both(flashbax, factory, *args, **options):
    """Returns the drop-in's buffer and flashbax's, with their functions jitted."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # its advice on the arguments
        made = [getattr(each, factory)(*args, **options) for each in (fbx, flashbax)]
    return [x.replace(**{name: jax.jit(f) for name, f in vars(x).items()}) for x in made]


def steps(first, shape):
    name = first + np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    return {"name": name, "obs": (np.stack([name, -name], -1).astype(np.float32),)}


def names_in(sample):
    found = sample.experience
    leaves = found if isinstance(found, tuple) else [found]
    for each in leaves:
        np.testing.assert_array_equal(each["obs"][0][..., 1], -each["name"])
    return np.concatenate([np.reshape(x["name"], (len(x["name"]), -1)) for x in leaves], axis=1)


@functools.partial(jax.jit, static_argnums=0)
def many_samples(sample, state):
    samples = jax.vmap(sample, (None, 0))(state, jax.random.split(KEY, DRAWS))
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), samples)


def offer(buffer, state):
    """Returns the distinct windows drawn, with probabilities and indices, or else with counts."""
    sample = jax.device_get(many_samples(buffer.sample, state))
    windows, first, counts = np.unique(names_in(sample), True, False, True, axis=0)
    if not hasattr(sample, "indices"):
        return windows, counts, None
    return windows, sample.probabilities[first], sample.indices[first]


def assert_same_course(pair, shapes, seed):
    states, rng, first = [x.init(EXAMPLE) for x in pair], np.random.default_rng(seed), 1
    for shape in shapes:
        batch, first = steps(first, shape), first + int(np.prod(shape))
        states = [x.add(state, batch) for x, state in zip(pair, states, strict=True)]
        ours, theirs = (
            (x.can_sample(state), state.current_index, state.is_full, state.experience)
            for x, state in zip(pair, states, strict=True)
        )
        chex.assert_trees_all_equal(ours, theirs)
        if not theirs[0] or not has_mass(states[1]):
            continue
        ours, theirs = (offer(*each) for each in zip(pair, states, strict=True))
        np.testing.assert_array_equal(ours[0], theirs[0])
        if ours[2] is None:
            assert_frequencies(ours[1], np.ones(len(ours[1])))
            continue
        np.testing.assert_allclose(ours[1], theirs[1], rtol=1e-4)
        np.testing.assert_array_equal(ours[2], theirs[2])
        rows = rng.choice(len(ours[2]), 3)  # which may repeat
        priorities = rng.uniform(0.5, 9, 3).astype(np.float32)
        states = [
            x.set_priorities(state, ours[2][rows], priorities)
            for x, state in zip(pair, states, strict=True)
        ]


def has_mass(state):
    """With a long period, there are moments when no window is whole."""
    return not hasattr(state, "sum_tree_state") or state.sum_tree_state.nodes[0] > 0.1


@pytest.mark.parametrize(
    "factory", ["make_trajectory_buffer", "make_prioritised_trajectory_buffer"]
)
@pytest.mark.parametrize(
    ("rows", "length", "period", "minimum", "size", "adds"),
    [
        (2, 3, 1, 5, {"max_length_time_axis": 7}, (1, 7)),
        (3, 4, 3, 0, {"max_size": 35}, (1, 5)),
        (1, 2, 5, 11, {"max_length_time_axis": 11}, (2, 3)),
    ],
    ids=str,
)
@given(data=st.data(), seed=st.integers(0, 100))
def test_trajectories(flashbax, factory, rows, length, period, minimum, size, adds, data, seed):
    pair = both(flashbax, factory, rows, BATCH, length, period, minimum, **size)
    times = data.draw(st.lists(st.sampled_from(adds), min_size=8, max_size=14))
    assert_same_course(pair, [(rows, time) for time in times], seed)


@pytest.mark.parametrize(
    ("factory", "options", "shape"),
    [
        ("make_flat_buffer", {}, ()),
        ("make_flat_buffer", {"add_batch_size": 2}, (2,)),
        ("make_flat_buffer", {"add_sequences": True}, (3,)),
        ("make_item_buffer", {}, ()),
        ("make_item_buffer", {"add_sequences": True}, (3,)),
        ("make_item_buffer", {"add_sequences": True, "add_batches": True}, (2, 3)),
        ("make_prioritised_flat_buffer", {"add_sequences": True, "add_batch_size": 2}, (2, 3)),
        ("make_prioritised_item_buffer", {"add_batches": True, "priority_exponent": 1.0}, (2,)),
    ],
    ids=str,
)
def test_pairs_and_items(flashbax, factory, options, shape):
    pair = both(flashbax, factory, 9, 4, BATCH, **options)
    assert_same_course(pair, [shape] * 20, seed=0)
    ours, theirs = (jax.eval_shape(x.sample, x.init(EXAMPLE), KEY) for x in pair)
    assert type(ours).__name__ == type(theirs).__name__
    chex.assert_trees_all_equal_shapes_and_dtypes(
        *({name: jax.tree.leaves(x) for name, x in vars(each).items()} for each in (ours, theirs))
    )


@pytest.mark.parametrize(("row_length", "added", "taken"), [(7, 3, 2), (4, 2, 4)])
@given(adds=st.lists(st.booleans(), min_size=20, max_size=40))
def test_the_queue(flashbax, row_length, added, taken, adds):
    pair = both(flashbax, "make_trajectory_queue", row_length, 2, added, taken)
    states = [x.init(EXAMPLE) for x in pair]
    for t, wants_to_add in enumerate(adds):
        ours, theirs = (
            (
                x.can_add(state),
                x.can_sample(state),
                state.is_full,
                state.read_index,
                state.write_index,
            )
            for x, state in zip(pair, states, strict=True)
        )
        chex.assert_trees_all_equal(ours, theirs)
        if wants_to_add and theirs[0]:
            batch = steps(10 * t, (2, added))
            states = [x.add(state, batch) for x, state in zip(pair, states, strict=True)]
        elif theirs[1]:
            states, samples = zip(*map(lambda x, s: x.sample(s), pair, states), strict=True)
            chex.assert_trees_all_equal(*(sample.experience for sample in samples))


@pytest.mark.parametrize(
    "proportions", [[1, 1, 1], [0.1, 0.7, 0.2], [0, 2, 5], np.float32([0, 0.3, 0.7])], ids=str
)
def test_the_mixer(flashbax, proportions):
    def mixed(library):
        buffer = library.make_item_buffer(16, 1, 10)
        empty = buffer.init(jnp.int32(0))
        states = [buffer.add(empty, jnp.int32(k)) for k in range(3)]
        mixer = library.make_mixer([buffer] * 3, 10, proportions)
        ready = mixer.can_sample(states), mixer.can_sample([*states[:2], empty])
        return jax.jit(mixer.sample)(states, KEY).experience, ready

    chex.assert_trees_all_equal(mixed(fbx), mixed(flashbax))


def test_a_call_can_override_its_factory(flashbax):
    def program(library):
        steps, zero = jnp.arange(5)[None], jnp.int32(0)
        windows = library.make_trajectory_buffer(1, 64, 2, 1, 22 / 4, max_length_time_axis=8)
        state = windows.add(windows.init(zero), steps)
        longer = windows.sample(state, KEY, sequence_length=3, period=2).experience
        ready = windows.can_sample(state), windows.can_sample(state, min_length_time_axis=5)

        queue = library.make_trajectory_queue(6, 1, 5, 2)
        state, taken = queue.sample(queue.add(queue.init(zero), steps), sequence_length=4)
        ready += queue.can_add(state, add_sequence_length=6), queue.can_sample(state)
        ready += (queue.can_sample(state, sample_sequence_length=1),)

        items = library.make_prioritised_item_buffer(8, 1, 4, add_sequences=None, add_batches=1)
        state = items.add(items.init(zero), steps[0, :2])
        state = items.set_priorities(state, steps[0, :1], jnp.full(1, 9.0), priority_exponent=0.5)
        probabilities = items.sample(state, KEY).probabilities
        return np.unique(longer, axis=0), ready, taken.experience, np.sort(probabilities)

    chex.assert_trees_all_close(program(fbx), program(flashbax))


@pytest.mark.parametrize("x64", [False, True])
def test_shapes_and_dtypes_are_flashbaxs_also_of_an_abstract_state(flashbax, x64):
    def specs(library):
        buffer = library.make_prioritised_item_buffer(8, 1, 4)
        state = jax.eval_shape(buffer.init, {"x": np.zeros(3, np.float32)})
        sample = jax.eval_shape(buffer.sample, state, KEY)
        of_state = state.experience, state.current_index, state.is_full
        return of_state, sample.experience, sample.indices, sample.probabilities

    with enable_x64(x64):
        chex.assert_trees_all_equal_shapes_and_dtypes(specs(fbx), specs(flashbax))


def parameters(function):
    listed = inspect.signature(function).parameters.values()
    return [(x.name, x.default) for x in listed if x.kind != x.KEYWORD_ONLY]


BUFFERS = [name for name in fbx.__all__ if inspect.ismodule(getattr(fbx.buffers, name, None))]
MODULES = [".utils", ".vault", ".vault.vault", ".buffers", ".buffers.sum_tree", ""]


@pytest.mark.parametrize("module", [*MODULES, *(f".buffers.{name}" for name in BUFFERS)])
def test_flashbaxs_names_arguments_and_defaults_are_all_there(flashbax, module):
    ours, theirs = (importlib.import_module(x.__name__ + module) for x in (fbx, flashbax))
    for name, value in vars(theirs).items():
        if name.startswith("_") or not getattr(value, "__module__", "").startswith("flashbax"):
            continue
        assert hasattr(ours, name), name
        if inspect.isfunction(value) or name == "Vault":
            own, expected = parameters(getattr(ours, name)), parameters(value)
            pairs = zip([x for x in own if x[0] != "dtype" or x in expected], expected, strict=True)
            for (our_name, our_default), (their_name, default) in pairs:
                assert our_name == their_name
                assert default in (our_default, inspect.Parameter.empty)


def doubled(state):
    return state.replace(experience=jax.tree.map(lambda x: 2 * x, state.experience))


def assigned(state):
    state.experience["name"] = state.experience["name"] + 1000
    state.experience["obs"] = (state.experience["obs"][0] + jnp.array([1000.0, -1000.0]),)
    return state


def constructed(state):
    return type(state)(**state)


def emptied(state):
    if hasattr(state, "sum_tree_state"):
        return state  # flashbax would go on drawing the forgotten windows
    return state.replace(current_index=0 * state.current_index, is_full=state.is_full & False)


def fields(state):
    return {name: jax.tree.leaves(value) for name, value in state.items()}


@pytest.mark.parametrize(
    "factory", ["make_trajectory_buffer", "make_prioritised_trajectory_buffer"]
)
@given(
    changes=st.lists(st.sampled_from([doubled, assigned, constructed, emptied, None]), min_size=10),
    seed=st.integers(0, 100),
)
def test_states_that_are_changed_or_swapped_between_adds(flashbax, factory, changes, seed):
    pair = both(flashbax, factory, 2, BATCH, 3, 1, 5, max_length_time_axis=7)
    states, rng = [x.init(EXAMPLE) for x in pair], np.random.default_rng(seed)
    for t, change in enumerate(changes[:14]):
        # With None, each library goes on with the other's state.
        states = states[::-1] if change is None else [change(state) for state in states]
        batch = steps(10**5 * (t + 1) // 64, (2, rng.choice([1, 7])))
        states = [x.add(state, batch) for x, state in zip(pair, states, strict=True)]
        if hasattr(pair[0], "set_priorities") and pair[1].can_sample(states[1]):
            index = pair[1].sample(states[1], jax.random.key(t)).indices[:1]
            priority = rng.uniform(0.5, 9, 1).astype(np.float32)
            states = [
                x.set_priorities(s, index, priority) for x, s in zip(pair, states, strict=True)
            ]
        chex.assert_trees_all_close(*map(fields, states), atol=1e-4)
        if pair[1].can_sample(states[1]):
            ours, theirs = (offer(*each) for each in zip(pair, states, strict=True))
            np.testing.assert_array_equal(ours[0], theirs[0])
