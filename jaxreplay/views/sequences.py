"""Reading windows of consecutive steps."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.checks import options
from jaxreplay.checks.index import as_index
from jaxreplay.dispatch import batch_axis, compiled
from jaxreplay.records import Draw, Index, Sequence
from jaxreplay.storage import wrap
from jaxreplay.storage.rows import MAX_STEP
from jaxreplay.storage.state import Buffer, check_store
from jaxreplay.views.chosen import after_extras, read_extras, weights
from jaxreplay.xla import select


def sequences(
    buffer: Buffer,
    index: Draw | Index,
    length: int,
    *,
    burn_in: int = 0,
    cross_episodes: bool = False,
) -> Sequence:
    """Reads `length` steps from each index on, and the `burn_in` steps before it.

    Steps that are not held, or are of another episode, are zeros with `valid=False`. To draw only
    windows that are full, give `init` a `Starts`.

    Args:
        buffer: From `init`.
        index: A `Draw`, whose weights and probabilities carry over, or an `Index`, of any shape.
        length: Steps from the index on. Static.
        burn_in: Steps before the index, to warm up a recurrent state. Static.
        cross_episodes: Go on into other episodes, whose first steps `is_first` marks.

    Returns:
        A `Sequence` whose per-step leaves are `[burn_in + length, *index.shape, ...]`.

    Example:
        >>> step = jrp.Transition(1, 0, 1.0, False, False, 2)
        >>> buffer = jrp.add(jrp.init(step, 8), step)
        >>> first = jrp.draw(buffer, jax.random.key(0), ())
        >>> buffer = jrp.add(buffer, step.replace(obs=2, terminated=True, next_obs=3))
        >>> buffer = jrp.add(buffer, step.replace(obs=7, next_obs=8))
        >>> window = jrp.sequences(buffer, first, 3)
        >>> window.obs.tolist(), window.valid.tolist()
        ([1, 2, 0], [True, True, False])
        >>> jrp.sequences(buffer, first, 3, cross_episodes=True).is_first.tolist()
        [True, False, True]
    """
    check_store(buffer, Buffer)
    as_index(index)
    length = options.whole_number("length", length)
    burn_in = options.whole_number("burn_in", burn_in, minimum=0)
    if burn_in + length > MAX_STEP:
        raise ValueError(f"burn_in + length is {burn_in + length}, past the limit of 2**29 - 1.")
    cross_episodes = options.switch("cross_episodes", cross_episodes)
    return read_sequences(buffer, index, length, burn_in, cross_episodes)


def _layout(chosen: Draw | Index, **_: Any) -> tuple[dict[str, int], Sequence]:
    axis = batch_axis(chosen)
    dims: dict[str, Any] = dict.fromkeys(Sequence.__dataclass_fields__, axis + 1)
    dims.update(start=axis, weight=axis, probability=axis)
    return {"chosen": axis}, Sequence(**dims)


@compiled(_layout, static=("length", "burn_in", "cross_episodes"))
def read_sequences(
    buffer: Buffer, chosen: Draw | Index, length: int, burn_in: int, cross_episodes: bool
) -> Sequence:
    streams, observations, index = buffer._streams, buffer._observations, as_index(chosen)
    start = streams.locate(index)
    env, slot, _, valid = window = streams.window(start, burn_in, length)
    rows = buffer._rows.read(env, slot, lazily=True)
    if not cross_episodes:
        # Of two steps, the later is in the earlier's episode if its number covers their distance.
        time = jax.lax.broadcasted_iota(jnp.int32, slot.shape, 0) - burn_in
        valid &= jnp.where(time < 0, rows.step[burn_in][None] >= -time, rows.step >= time)
        slot = jnp.where(valid, slot, streams.length)

    obs_slot = observations.frames.prefetched(env, rows.obs_slot)
    next_slot = wrap.forward(obs_slot, 1, observations.slots)
    extras = read_extras(buffer, env, slot)
    per_step = streams.window_index(window, valid)
    return Sequence(
        obs=observations.read(env, obs_slot, rows.step, valid, lazily=True),
        action=buffer._action.read(env, slot, lazily=True),
        reward=select(valid, rows.reward, 0),
        terminated=valid & rows.terminated,
        truncated=valid & rows.truncated,
        next_obs=observations.read(env, next_slot, rows.step + 1, valid, lazily=True),
        extras=extras,
        is_first=valid & (rows.step == 0),
        valid=valid,
        index=after_extras(per_step, extras),
        start=after_extras(index, extras),
        **weights(chosen, start.live),
    )
