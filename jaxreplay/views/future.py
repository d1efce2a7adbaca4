"""Choosing a later step of the same episode, as a goal."""

from typing import Any, Literal

import jax
import jax.numpy as jnp

from jaxreplay.checks import options
from jaxreplay.checks.index import as_index
from jaxreplay.compiling import vary_with
from jaxreplay.dispatch import by_row, compiled
from jaxreplay.records import Draw, Index
from jaxreplay.sampling.bits import expand, open_fraction, random_below, set_apart
from jaxreplay.storage import wrap
from jaxreplay.storage.state import Buffer, across, check_store
from jaxreplay.storage.streams import Position

_STRATEGIES = ("uniform", "final", "geometric")


def future(
    buffer: Buffer,
    key: jax.Array,
    index: Draw | Index,
    *,
    strategy: Literal["uniform", "final", "geometric"] = "uniform",
    gamma: Any = None,
) -> Index:
    """Picks, for each index, the same transition or a later one of its episode.

    The goal is that transition's `next_obs`. An episode that is still running ends at its newest
    transition. A dead index gives a dead one.

    Args:
        buffer: From `init`.
        key: One PRNG key.
        index: A `Draw` or an `Index`, of any shape.
        strategy: "uniform" among them; "final" for the episode's last; or "geometric", where the
            one k steps later has a chance in proportion to `gamma**k`.
        gamma: For "geometric": a scalar in [0, 1] that may be traced.

    Example:
        >>> step, key = jrp.Transition(0, 0, 0.0, False, False, 1), jax.random.key(0)
        >>> buffer = jrp.add(jrp.init(step, 8), step)
        >>> first = jrp.draw(buffer, key, ())
        >>> buffer = jrp.add(buffer, step.replace(obs=1, next_obs=2))
        >>> int(jrp.transitions(buffer, jrp.future(buffer, key, first, strategy="final")).next_obs)
        2
    """
    check_store(buffer, Buffer)
    if strategy not in _STRATEGIES:
        raise ValueError(f"strategy must be one of {_STRATEGIES}, got {strategy!r}.")
    if strategy == "geometric" and gamma is None:
        raise ValueError('strategy="geometric" needs gamma: pass gamma=0.99.')
    if gamma is not None:
        if strategy != "geometric":
            raise ValueError(f'gamma is for strategy="geometric" only, not {strategy!r}.')
        gamma = options.scalar("gamma", gamma, maximum=1)
    return choose_future(buffer, options.prng_key(key), as_index(index), gamma, strategy)


@compiled(by_row, static=("strategy",))
def choose_future(
    buffer: Buffer, key: jax.Array, chosen: Index, gamma: jax.Array | None, strategy: str
) -> Index:
    streams, key = buffer._streams, across(buffer).own_key(set_apart(key, "future"))
    start = streams.locate(chosen)
    ahead = last = _steps_to_the_end(buffer, start)
    if strategy != "final":
        ahead = random_below(key, chosen.shape, last + 1)
    if gamma is not None:
        ahead = jnp.where(gamma < 1, _geometric(key, last, gamma.astype(jnp.float32)), ahead)
    return streams.index(start.env, wrap.forward(start.slot, ahead, streams.length), start.live)


def _steps_to_the_end(buffer: Buffer, start: Position) -> jax.Array:
    """A binary search. Every new episode skips an observation slot, so the gap gives it away."""
    streams, bits = buffer._streams, (buffer._streams.length - 1).bit_length()
    newest = jnp.where(start.live, streams.size[start.env] - 1 - start.offset, 0)
    first = buffer._rows.read(start.env, start.slot).obs_slot

    def try_bit(done: jax.Array, known: jax.Array) -> jax.Array:
        ahead = jnp.minimum(known + (jnp.int32(2**bits // 2) >> done.astype(jnp.int32)), newest)
        row = buffer._rows.read(start.env, wrap.forward(start.slot, ahead, streams.length))
        same_episode = wrap.backward(row.obs_slot, first, buffer._observations.slots) == ahead
        return jnp.where(same_episode, ahead, known)

    return jax.lax.fori_loop(jnp.int32(0), bits, try_bit, vary_with(jnp.zeros_like(first), first))


def _geometric(key: jax.Array, last: jax.Array, gamma: jax.Array) -> jax.Array:
    """Inverts the distribution function of `gamma**k` over 0 to `last`."""
    fraction = open_fraction(expand(jax.random.bits(key, (2,), jnp.uint32), last.size))
    decay = jnp.log(gamma)
    reach = fraction.reshape(last.shape) * jnp.expm1((last + 1).astype(jnp.float32) * decay)
    return jnp.clip((jnp.log1p(reach) / decay).astype(jnp.int32), 0, last)
