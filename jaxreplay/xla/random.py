"""Fast random numbers, made by hashing.

Sampling a batch needs a random number for each of its transitions. Making them all with JAX's
random generator, Threefry, would take most of the sampling time. So Threefry makes only a *seed* of
two uint32 values, and random number `i` is a cheap hash of the seed and `i`.

In this module's names, a *word* is a uint32.
"""

from __future__ import annotations

import math
import zlib
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.checks.scalars import generator_name, is_key
from jaxreplay.xla.barriers import materialize, materialize_on_cpu
from jaxreplay.xla.indexing import wrap_backward
from jaxreplay.xla.sharding import vary_with

# Each round of the shuffle swaps positions on a coin flip. Two positions that get the same flips in
# every round stay the same distance apart, which biases the shuffle. Running 8 more rounds than
# `size.bit_length()` keeps that bias under 1 part in 256.
_SPARE_ROUNDS = 8
# A CPU runs the rounds as a loop if it shuffles at most this many positions at once.
_FEW_POSITIONS = 1024


def set_apart(key: jax.Array, purpose: str) -> jax.Array:
    """Returns a new key, derived from `key` and the string `purpose`.

    Numbers drawn with the new key are independent of numbers drawn with `key` itself. So a user can
    pass the same key to two functions, such as `draw` and `future`, without correlating them.
    """
    return jax.random.fold_in(key, jnp.uint32(zlib.crc32(purpose.encode())))


def random_words(key: jax.Array, count: int) -> jax.Array:
    """Returns `jax.random.bits(key, (count,), jnp.uint32)`.

    On a CPU, JAX runs Threefry as a loop of a dozen kernels, each of which takes time to compile
    and to launch. Written out, it is one kernel.
    """
    key = key if is_key(key.dtype) else jax.random.wrap_key_data(key)
    plain = jax.random.bits(key, (count,), jnp.uint32)  # JAX's check for reused keys sees this.
    if generator_name(key.dtype) != "threefry2x32":
        return plain
    number, half = jnp.arange(count, dtype=jnp.uint32), -(-count // 2)
    if jax.config.jax_threefry_partitionable:
        x, y = _threefry(key, jnp.zeros_like(number), number)
        return materialize_on_cpu(x ^ y)
    partner = number % half + half
    x, y = _threefry(key, number % half, jnp.where(partner < count, partner, 0))
    return materialize_on_cpu(jnp.where(number < half, x, y))


def _threefry(key: jax.Array, x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Hashes pairs of words with the 20 rounds of Threefry-2x32 (Salmon and others, 2011)."""
    first, second = jax.random.key_data(key)
    schedule = first, second, first ^ second ^ jnp.uint32(0x1BD11BDA)
    x, y = x + first, y + second
    for turn in range(1, 6):
        for bits in (13, 15, 26, 6) if turn % 2 else (17, 29, 16, 24):
            x += y
            y = (y << bits | y >> 32 - bits) ^ x
        x, y = x + schedule[turn % 3], y + schedule[(turn + 1) % 3] + turn
    return x, y


def hashed(seed: jax.Array, counter: jax.Array) -> jax.Array:
    """Returns a random uint32 for each integer in `counter`, by hashing the integer with `seed`.

    `seed` is two random uint32 values, and plays the role of a PRNG key. `counter` is usually 0, 1,
    2 and so on. The same seed and integer always give the same result. If the seed is random, each
    result is exactly uniform, and results from different seeds are independent.
    """
    return scramble(scramble(counter.astype(jnp.uint32) ^ seed[0]) + seed[1])


def expand(seed: jax.Array, count: int) -> jax.Array:
    """Returns `count` random words, made from a `seed` of two words."""
    return hashed(seed, jnp.arange(count, dtype=jnp.uint32))


def random_below(key: jax.Array, shape: tuple[int, ...], limit: jax.Array) -> jax.Array:
    """Returns uniform random integers in `[0, limit)`, or zeros if `limit` is 0."""
    counter = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    # `materialize_on_cpu` makes a CPU compute the random numbers once. Otherwise XLA would compute
    # them again inside every operation that uses them.
    return materialize_on_cpu(hashed_below(key, counter, limit))


def resample(keys: jax.Array, number: jax.Array, limit: jax.Array) -> jax.Array:
    """Returns parts of bootstrap resamples, one resample for each PRNG key in `keys`.

    A bootstrap resample is a list of `limit` random integers in `[0, limit)`, drawn with
    replacement. The list is never stored, because any element of it can be computed by hashing.
    `result[i, j]` is element `number[i, j]` of the list that belongs to `keys[i]`.
    """
    # `materialize` stops XLA from repeating the hashing for each use of the result.
    return materialize(jax.vmap(hashed_below, (0, 0, None))(keys, number, limit))


def hashed_below(key: jax.Array, counter: jax.Array, limit: jax.Array) -> jax.Array:
    """Returns a uniform random integer in `[0, limit)` for each element of `counter`.

    The same `key` and the same value in `counter` always give the same integer.

    The integer is `floor(limit * u)`, where u is a random fraction made from 64 random bits. 32
    bits would be too few. With a limit of a billion, some results would then come from 5 of the
    2**32 values of u and others from only 4, which makes the former 25% more likely.
    """
    high, low = (hashed(seed, counter) for seed in random_words(key, 4).reshape(2, 2))
    scale = limit.astype(jnp.uint32)
    # The next lines compute `floor(limit * u)` in 32-bit arithmetic, where u is `(high + low /
    # 2**32) / 2**32`. The result is the top 32 bits of `high * limit`. It is 1 larger if adding the
    # contribution of `low` overflows the bottom 32 bits of that product.
    fraction = high * scale
    carry = fraction + high_word(low, scale) < fraction
    return (high_word(high, scale) + carry.astype(jnp.uint32)).astype(jnp.int32)


def open_fraction(words: jax.Array) -> jax.Array:
    """Converts random uint32 values to uniform float32 values strictly between 0 and 1."""
    return ((words >> 9).astype(jnp.float32) + 0.5) * 2.0**-23


def high_word(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns `a * b // 2**32` for two uint32 arrays, without overflow or 64-bit arithmetic.

    If `a` is a random uint32, the result is a random integer in `[0, b)`.

    `lax.mulhi` computes the same, but on JAX 0.10 it does not compile inside `shard_map`.
    """
    a_high, a_low, b_high, b_low = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    first = a_high * b_low + (a_low * b_low >> 16)
    second = a_low * b_high + (first & 0xFFFF)
    return a_high * b_high + (first >> 16) + (second >> 16)


def scramble(words: jax.Array) -> jax.Array:
    """Returns a one-to-one hash of each uint32, using the final mixing step of MurmurHash3.

    Flipping any bit of the input flips about half of the bits of the output.
    """
    words = (words ^ (words >> 16)) * jnp.uint32(0x85EBCA6B)
    words = (words ^ (words >> 13)) * jnp.uint32(0xC2B2AE35)
    return words ^ (words >> 16)


# Shuffles the numbers 0 to `size - 1`, in a way that can be computed for a few numbers alone.
#
# `jax.random.permutation` sorts all `size` numbers. Here, finding where one number lands needs
# neither a sort nor an array of that size.
#
# The algorithm is the swap-or-not shuffle (Hoang, Morris and Rogaway, 2012), which works for any
# size. It runs in rounds. Each round picks a random number, the pivot, and pairs each position x
# with the position `(pivot - x) % size`. A coin flip for each pair then decides whether the two
# positions swap.


def words_to_permute(size: int) -> int:
    """Returns how many random uint32 values `permute` needs to shuffle up to `size` items."""
    return 1 + 2 * (size.bit_length() + _SPARE_ROUNDS)


def permute(position: jax.Array, size: jax.Array | int, words: jax.Array) -> jax.Array:
    """Shuffles the numbers 0 to `size - 1`, and returns where each number in `position` lands.

    `words` supplies the randomness. It is an array of random uint32 values, whose length
    `words_to_permute` gives. Calls with the same `words` and `size` use the same shuffle. Each
    number is equally likely to land anywhere.
    """
    salts = words[1::2]
    # `materialize` makes XLA compute the pivots once. Otherwise XLA would compute them again for
    # every element of `position`.
    pivots = materialize(high_word(words[::2], jnp.uint32(size)).astype(jnp.int32))

    def swap(position: jax.Array, pivot_and_salt: Any) -> tuple[jax.Array, None]:
        pivot, salt = pivot_and_salt
        partner = wrap_backward(pivot, position, size)
        coin = scramble(jnp.maximum(position, partner).astype(jnp.uint32) ^ salt) >> 31
        return jnp.where(coin == 1, partner, position), None

    def all_rounds(unroll: bool) -> jax.Array:
        first = vary_with(position, (pivots, salts))
        return jax.lax.scan(swap, first, (pivots[1:], salts), unroll=len(salts) if unroll else 1)[0]

    # A loop compiles faster, but passes over all positions in every round. So for many positions,
    # and on a GPU, the rounds are unrolled into one kernel.
    position = jax.lax.platform_dependent(
        cpu=lambda: all_rounds(position.size > _FEW_POSITIONS), default=lambda: all_rounds(True)
    )
    # Shifting all positions by one random amount makes every destination exactly equally likely.
    # `materialize` stops XLA from repeating the loop above for each use of the result.
    return materialize(wrap_backward(position, pivots[0], size))
