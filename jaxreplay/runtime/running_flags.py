"""Cumulative operations on booleans of shape `[time, columns]`, along the time axis.

XLA's cumulative sums and maximums are slow on a CPU. There, the booleans of 32 steps are packed
into the bits of one integer, called a *word*. One instruction then counts a word's true bits, or
finds the last one, and XLA's cumulative operations run only over the words. A GPU or TPU uses XLA's
operations directly, which takes fewer kernels.
"""

import jax
import jax.numpy as jnp

from jaxreplay.runtime.barriers import materialize

_BITS = 32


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
