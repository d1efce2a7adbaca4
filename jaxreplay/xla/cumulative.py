"""Cumulative operations along the time axis, which let many steps be added without a loop.

Arrays have the shape `[time, num_envs]`. The functions take a shortcut if there is only one step,
because XLA would launch kernels even for the cumulative sum of a single value.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.aliases import PyTree
from jaxreplay.xla.barriers import materialize
from jaxreplay.xla.indexing import select

_BITS = 32


def is_all_true(flags: jax.Array | np.ndarray) -> bool:
    """Whether every flag is known to be true at trace time, which allows cheaper code."""
    return isinstance(flags, np.ndarray) and bool(flags.all())


def count(flags: jax.Array) -> jax.Array:
    """Returns the number of true flags up to and including each step."""
    if is_all_true(flags):
        return jax.lax.broadcasted_iota(jnp.int32, flags.shape, 0) + 1
    return flags.astype(jnp.int32) if len(flags) == 1 else count_true(flags)


def count_from(flags: jax.Array) -> jax.Array:
    """Returns the number of true flags at or after each step."""
    through = count(flags)
    return through[-1:] - through + _ones(flags)


def largest(values: jax.Array) -> jax.Array:
    """Returns the largest value up to and including each step."""
    return values if len(values) == 1 else jax.lax.cummax(values)


def previous(values: jax.Array, first: jax.Array) -> jax.Array:
    """Returns the values shifted one step later in time, with `first` at step 0."""
    return first[None] if len(values) == 1 else jnp.concatenate([first[None], values[:-1]])


def count_since(
    restarts: jax.Array, flags: jax.Array, first: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """For each step, counts the earlier true `flags` since the last step where `restarts` was true.

    The result is `found` and the final `counter` of this loop:

        counter = first
        for t in range(time):
            found[t] = counter = 0 if restarts[t] else counter
            counter += flags[t]
    """
    through = count(flags)
    earlier = through - _ones(flags)
    if is_all_true(flags):  # `earlier` is then just each step's number
        origin = last_true(restarts, -first[None])
    else:
        origin = largest(jnp.where(restarts, earlier, -first[None]))
    return earlier - origin, (through - origin)[-1]


def latest(values: PyTree, used: jax.Array, first: PyTree) -> tuple[PyTree, PyTree]:
    """For each step, finds the value of the most recent earlier step at which `used` was true.

    The result is `found` and the final `value` of this loop:

        value = first
        for t in range(time):
            found[t] = value
            value = values[t] if used[t] else value
    """
    if len(used) == 1:
        last = jax.tree.map(lambda new, old: select(used[0], new[0], old), values, first)
        return jax.tree.map(lambda old: old[None], first), last
    if is_all_true(used):
        return jax.tree.map(previous, values, first), jax.tree.map(lambda new: new[-1], values)
    env, last_used = jax.lax.broadcasted_iota(jnp.int32, used.shape, 1), last_true(used, -1)

    def at(time: jax.Array) -> PyTree:
        return jax.tree.map(
            lambda new, old: select(time >= 0, new[time, env[: len(time)]], old[None]),
            values,
            first,
        )

    found = at(previous(last_used, jnp.full_like(last_used[0], -1)))
    return found, jax.tree.map(lambda leaf: leaf[0], at(last_used[-1:]))


def _ones(flags: jax.Array) -> jax.Array | int:
    return 1 if is_all_true(flags) else flags.astype(jnp.int32)


# Cumulative operations on booleans of shape `[time, columns]`, along the time axis.
#
# XLA's cumulative sums and maximums are slow on a CPU. There, the booleans of 32 steps are packed
# into the bits of one integer, called a *word*. One instruction then counts a word's true bits, or
# finds the last one, and XLA's cumulative operations run only over the words. A GPU or TPU uses
# XLA's operations directly, which takes fewer kernels.


def count_true(flags: jax.Array) -> jax.Array:
    """Returns the number of true flags up to and including each step."""

    def plainly(flags: jax.Array) -> jax.Array:
        return jax.lax.cumsum(flags.astype(jnp.int32))

    def by_words(flags: jax.Array) -> jax.Array:
        words, so_far = _pack(flags)
        counts = _count_bits(so_far)
        if len(words) > 1:
            counts += jax.lax.cumsum(_count_bits(words)) - _count_bits(words)
        return _unpack(counts, len(flags))

    return jax.lax.platform_dependent(flags, cpu=by_words, default=plainly)


def last_true(flags: jax.Array, otherwise: jax.Array | int) -> jax.Array:
    """Returns the last step with a true flag, up to and including each step.

    Before the first true flag, the result is `otherwise`, which must not be positive.
    """

    def plainly(flags: jax.Array) -> jax.Array:
        time = jax.lax.broadcasted_iota(jnp.int32, flags.shape, 0)
        return jax.lax.cummax(jnp.where(flags, time, otherwise))

    def by_words(flags: jax.Array) -> jax.Array:
        words, so_far = _pack(flags)
        last = _last_step_in(so_far)
        if len(words) > 1:
            earlier = jax.lax.cummax(_last_step_in(words[:-1]))
            last = jnp.maximum(last, jnp.concatenate([jnp.full_like(earlier[:1], -1), earlier]))
        return _unpack(jnp.where(last >= 0, last, otherwise), len(flags))

    return jax.lax.platform_dependent(flags, cpu=by_words, default=plainly)


def _pack(flags: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Packs the flags into uint32 words, with step `32 * w + b` in bit `b` of word `w`.

    Returns the words, as `[words, 1, columns]`, and each step's word without the bits of later
    steps, as `[words, 32, columns]`. With fewer than 32 steps, axis 1 has one entry per step.
    """
    steps_per_word = min(len(flags), _BITS)
    padded = jnp.pad(flags, ((0, -len(flags) % steps_per_word), (0, 0)))
    bits = padded.reshape(-1, steps_per_word, flags.shape[1]).astype(jnp.uint32)
    position = jax.lax.broadcasted_iota(jnp.uint32, bits.shape, 1)
    words = (bits << position).sum(1, jnp.uint32, keepdims=True)
    return words, words & (jnp.uint32(2**_BITS - 1) >> (_BITS - 1 - position))


def _unpack(values: jax.Array, time: int) -> jax.Array:
    """Reshapes one value for each bit, `[words, 32, columns]`, to `[time, columns]`."""
    if len(values) > 1:
        # Without `materialize`, each user of the result would work out every step's word again.
        values = materialize(values)
    return jax.lax.collapse(values, 0, 2)[:time]


def _count_bits(words: jax.Array) -> jax.Array:
    return jax.lax.population_count(words).astype(jnp.int32)


def _last_step_in(words: jax.Array) -> jax.Array:
    """Returns the step of each word's highest true bit, or -1 if the word has none."""
    end = _BITS * (1 + jax.lax.broadcasted_iota(jnp.int32, words.shape, 0))
    return jnp.where(words == 0, -1, end - 1 - jax.lax.clz(words).astype(jnp.int32))
