"""Maintains an array of counters, which jaxreplay's flashbax states have and flashbax's own lack.

The counters are the fields of `RingCounts`, such as the number of overwritten steps. `state.ring`
copies them into the `Ring` that it returns. This makes `jaxreplay.stats` correct for that ring, and
keeps an index that was sampled from it valid after later adds. A `Vault` finds new steps by them.

Adding and sampling never depend on the counters' values. States of the real flashbax, and of users'
subclasses, work without them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.compat.flashbax._experience import Fields, StoredSteps
from jaxreplay.storage.counters import add_with_carry, join_halves
from jaxreplay.xla.sharding import vary_with

# The name of the state's field that holds jaxreplay's counters. If a checkpoint lacks the field,
# Orbax prints this name in its error, so the name itself tells the user what to do. Do not change
# it, because users' checkpoints contain it.
COUNTS = "_counts_if_missing_use_jaxreplay_upgrade"


class RingCounts(NamedTuple):
    """The counters that are needed, besides the items, to rebuild a ring exactly.

    Each counter is a uint32 scalar, and is 0 in a new ring.
    """

    wraps: jax.Array  # how many times `tail` has passed the end of the array and returned to 0
    tail: jax.Array  # the oldest item's position in the circular array
    # The number of items overwritten in each environment, split into its low and high 32 bits.
    overwritten_low: jax.Array
    overwritten_high: jax.Array
    refused: jax.Array  # the number of rejected items and updates, summed over all environments


_SHAPE = (len(RingCounts._fields),)


def first_counts(state: Fields) -> Any:
    """Returns the initial array of counters (all zeros) for a state with the fields `state`.

    The fields may be placeholders instead of arrays, such as `ShapeDtypeStruct`s or `vmap`'s
    `in_axes`. The result is then a matching placeholder.
    """
    is_full = state["is_full"]
    if isinstance(is_full, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct((*is_full.shape, *_SHAPE), np.uint32)
    if not holds_arrays(state):
        return is_full
    return vary_with(jnp.zeros((*np.shape(is_full), *_SHAPE), jnp.uint32), jnp.asarray(is_full))


def holds_arrays(state: Fields) -> bool:
    """Returns whether the state's fields contain data.

    Users also build states that only describe data, with shardings or `vmap`'s `in_axes` in place
    of the arrays. For those, the result is False.
    """
    has_steps = any(hasattr(leaf, "dtype") for leaf in jax.tree.leaves(state["experience"]))
    return has_steps and (isinstance(state["is_full"], int) or hasattr(state["is_full"], "dtype"))


def counts_of(state: Fields) -> RingCounts:
    if COUNTS in state:
        return RingCounts(*state[COUNTS])
    zeros = RingCounts(*jnp.zeros(_SHAPE, jnp.uint32))
    return zeros._replace(tail=StoredSteps.of(state).oldest.astype(jnp.uint32))


def count_removed(state: Fields, count: jax.Array, max_length: int, overwritten: bool) -> Fields:
    """Returns the counters' field after the oldest `count` steps were overwritten, or else read."""
    if COUNTS not in state:
        return {}
    counts, count = counts_of(state), count.astype(jnp.uint32)
    wraps, tail = jnp.divmod(counts.tail + count, jnp.uint32(max_length))
    counts = counts._replace(wraps=counts.wraps + wraps, tail=tail)
    if overwritten:
        high, low = add_with_carry(counts.overwritten_high, counts.overwritten_low, count)
        counts = counts._replace(overwritten_low=low, overwritten_high=high)
    return {COUNTS: jnp.stack(counts)}


def count_rejected(state: Fields, count: jax.Array) -> Fields:
    """Adds `count` to the state's counter of priorities that were rejected as NaN or infinite."""
    if COUNTS not in state:
        return {}
    counts = counts_of(state)
    return {COUNTS: jnp.stack(counts._replace(refused=counts.refused + count.astype(jnp.uint32)))}


def count_added(state: Fields) -> int:
    """Returns how many steps were ever added for each environment, including overwritten steps.

    Steps that were overwritten before a user constructed the state are not counted.
    """
    counts = counts_of(state)
    overwritten = int(join_halves(counts.overwritten_high, counts.overwritten_low))
    return overwritten + int(StoredSteps.of(state).size)
