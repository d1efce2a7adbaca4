import functools

import jax
import jax.numpy as jnp
import pytest

import jaxreplay as jrp
from jaxreplay.testing import assert_in_place
from tests.helpers import KEY, step
from tests.scripts import stack
from tests.versions import temporary_bytes

pytestmark = pytest.mark.slow

OBS = {"pixels": jnp.zeros((8, 8), jnp.uint8), "speed": jnp.zeros(6)}
STEP = step(OBS, OBS, action=jnp.zeros(6))


def shapes(capacity=2**20):
    """Returns the shapes and dtypes of a prioritized buffer, without allocating the buffer."""
    return jax.eval_shape(lambda: jrp.init(STEP, capacity, priority=jrp.Prioritized()))


def add_then_sample(buffer, key, transition):
    buffer = jrp.add(buffer, transition)
    return buffer, jrp.sample(buffer, key, 32)


def sample_then_add(buffer, key, transition):
    return jrp.add(buffer, transition), jrp.sample(buffer, key, 32)


def add_then_sample_the_old(buffer, key, transition):
    """Samples from the buffer as it was before the add, which forces a copy.

    The key for that sample depends on the new buffer's data, so both buffers must exist at once.
    """
    newer, batch = add_then_sample(buffer, key, transition)
    seed = sum(leaf.astype(jnp.uint32).sum() for leaf in jax.tree.leaves(batch))
    return newer, jrp.sample(buffer, jax.random.fold_in(key, seed), 32)


def add_in_half_precision(buffer, key, transition):
    """Adds and then casts the buffer to float16, as careless mixed-precision training would."""

    def rounded(leaf):
        return leaf.astype(jnp.float16) if leaf.dtype == jnp.float32 else leaf

    return jax.tree.map(rounded, jrp.add(buffer, transition))


def scanned(cycle):
    """Returns a function that runs `cycle` four times in a `lax.scan`."""

    def run(buffer, key, transition):
        keys = jax.random.split(key, 4)
        return jax.lax.scan(lambda buffer, key: cycle(buffer, key, transition), buffer, keys)

    return run


def failure(*args, **kwargs):
    """Returns the message of an `assert_in_place` call that must fail with exactly one cause."""
    with pytest.raises(AssertionError) as caught:
        assert_in_place(*args, **kwargs)
    assert str(caught.value).count("Likely cause") == 1
    return str(caught.value)


@pytest.mark.gate
def test_a_missing_donation_is_reported():
    for undonated in (add_then_sample, jax.jit(add_then_sample)):
        message = failure(undonated, shapes(), KEY, STEP)
        assert "args[0]: obs['pixels'], 128 MiB" in message
        assert "no donation" in message
    assert_in_place(jax.jit(add_then_sample, donate_argnums=0), shapes(), KEY, STEP)
    assert_in_place(add_then_sample, shapes(), KEY, STEP, donate_argnums=0)


@pytest.mark.parametrize("wrap", [lambda cycle: cycle, scanned], ids=["once", "scanned"])
@pytest.mark.gate_cases(0)
def test_an_older_buffer_still_in_use(wrap):
    message = failure(wrap(add_then_sample_the_old), shapes(), KEY, STEP, donate_argnums=0)
    assert "obs['pixels'], 128 MiB" in message
    assert "an older buffer that is still in use" in message
    assert_in_place(wrap(add_then_sample), shapes(), KEY, STEP, donate_argnums=0)


@pytest.mark.parametrize("cycle", [sample_then_add, scanned(sample_then_add)])
def test_a_read_before_a_write_fails_exactly_when_xla_allocates_a_copy(cycle):
    # JAX 0.10.2 copies the buffer here, while JAX 0.12.2 schedules the read first and needs no
    # copy. A GPU may copy only some leaves. So the expected result comes from XLA's memory use.
    jitted = jax.jit(cycle, donate_argnums=0)
    if (temporary := temporary_bytes(jitted, shapes(), KEY, STEP)) < 2**20:
        assert_in_place(jitted, shapes(), KEY, STEP)
    else:
        message = failure(jitted, shapes(), KEY, STEP)
        assert ("obs['pixels'], 128 MiB" in message) == (temporary >= 2**27)
        assert "a read before a write" in message


@pytest.mark.filterwarnings("ignore:Some donated buffers were not usable")
def test_a_conversion_of_dtype_is_reported():
    message = failure(add_in_half_precision, shapes(), KEY, STEP, donate_argnums=0)
    assert "obs['speed'], 48 MiB" in message
    assert "a conversion of dtype" in message


def test_cond_under_vmap_is_reported_and_a_mask_passes():
    def with_cond(buffer, transition, wanted):
        return jax.lax.cond(wanted, jrp.add, lambda buffer, _: buffer, buffer, transition)

    def with_mask(buffer, transition, wanted):
        return jrp.add(buffer, transition, mask=wanted)

    buffers = jax.tree.map(lambda s: jax.ShapeDtypeStruct((2, *s.shape), s.dtype), shapes())
    arguments = buffers, stack([STEP] * 2), jnp.ones(2, bool)
    message = failure(jax.vmap(with_cond), *arguments, donate_argnums=0)
    assert "obs['pixels'], 256 MiB" in message
    assert "cond under vmap" in message
    assert_in_place(jax.vmap(with_mask), *arguments, donate_argnums=0)


def test_a_warm_up_that_keeps_its_writes_out_of_cond_passes():
    def warm_up(buffer, key, transition):
        buffer, batch = add_then_sample(buffer, key, transition)
        ready = jrp.can_sample(buffer, 1000)
        errors = jax.lax.cond(ready, lambda: batch.reward, lambda: jnp.zeros(32))
        return jrp.update_priorities(buffer, batch.index.where(ready), errors)

    assert_in_place(warm_up, shapes(), KEY, STEP, donate_argnums=0)


def test_the_message_names_only_the_leaf_that_is_copied():
    def reads_old_actions(buffer, index, transition):
        newer = jrp.add(buffer, transition)
        shift = jrp.transitions(newer, index).action.argmax()
        index = jax.tree.map(lambda leaf: jnp.roll(leaf, shift), index)
        return newer, jrp.transitions(buffer, index).action

    index = jax.eval_shape(lambda buffer: jrp.draw(buffer, KEY, 8), shapes())
    message = failure(reads_old_actions, shapes(), index, STEP, donate_argnums=0)
    assert "action, 24 MiB" in message
    assert "obs" not in message


def test_a_nested_buffer_is_found_among_keyword_static_and_unused_arguments():
    @functools.partial(jax.jit, static_argnums=0, donate_argnames="state")
    def train(cycle, unused, nothing, *, state):
        buffer, batch = cycle(state["replay"], KEY, STEP)
        return {"replay": buffer, "params": state["params"] * batch.weight.mean()}

    state = {"params": jax.ShapeDtypeStruct((2**20 + 1, 6), jnp.float32), "replay": shapes()}
    assert_in_place(train, add_then_sample, jnp.ones(3), None, state=state)
    message = failure(train, add_then_sample_the_old, jnp.ones(3), None, state=state)
    assert "kwargs['state']['replay']: priority tree[0], 4 MiB" in message


def test_reading_needs_no_donation():
    assert_in_place(lambda buffer: jrp.sample(buffer, KEY, 32), shapes())


@pytest.mark.parametrize("capacity", [3, 32, 10**9])
def test_any_capacity_can_be_checked_without_allocating_the_buffer(capacity):
    assert_in_place(add_then_sample, shapes(capacity), KEY, STEP, donate_argnums=0)
    assert "obs['pixels']" in failure(add_then_sample, shapes(capacity), KEY, STEP)


def test_a_real_buffer_is_still_usable_after_the_check():
    buffer = jrp.init(STEP, 100)
    assert_in_place(add_then_sample, buffer, KEY, STEP, donate_argnums=0)
    assert jrp.size(buffer) == 0


def test_a_call_with_no_buffer_or_with_donation_given_twice_raises():
    with pytest.raises(ValueError, match="no Buffer"):
        assert_in_place(lambda x: x + 1, 1.0)
    with pytest.raises(TypeError, match="donate_argnums"):
        assert_in_place(jax.jit(jrp.clear), shapes(), donate_argnums=0)


@pytest.mark.gate_cases(0)
@pytest.mark.parametrize(
    "rebuild",
    [
        lambda x, source: x[source],
        lambda x, source: jnp.broadcast_to(x[source[0]], x.shape),
        lambda x, source: jnp.roll(x, 1, 0),
        lambda x, source: jnp.repeat(x[source[:2]], 2, 0),
        lambda x, source: jnp.stack([x[each] for each in source]),
        lambda x, source: jax.lax.map(lambda each: x[each], source),
    ],
)
def test_an_index_into_a_population_copies_every_buffer_and_replacing_one_does_not(rebuild):
    def take(population, source):
        return jax.tree.map(lambda x: rebuild(x, source), population)

    def replace(population, source):
        return jax.tree.map(lambda x: x.at[source[0]].set(x[source[1]]), population)

    population = jax.eval_shape(jax.vmap(lambda _: jrp.init(STEP, 1000)), source := jnp.arange(4))
    assert_in_place(replace, population, source, donate_argnums=0)
    with pytest.raises(AssertionError, match="index into a population"):
        assert_in_place(take, population, source, donate_argnums=0)
