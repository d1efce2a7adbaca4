"""Writes the warnings of `describe`. Each says what is wrong, its likely cause and the fix."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxreplay.inspection.concentration import Concentration
from jaxreplay.inspection.episode_table import Episodes
from jaxreplay.inspection.fields import Field
from jaxreplay.storage import (
    LONG_EPISODE,
    Buffer,
    Counters,
    Metadata,
    Pool,
    Ranked,
    Ring,
    Store,
    memory_warning,
    reset_warning,
)

# Priorities are reported if they sample like a uniform buffer with under this share of the data.
_CONCENTRATED_SHARE = 0.01


def diagnose(
    store: Buffer | Ring | Pool,
    counters: Counters,
    fields: dict[str, Field],
    stored: Episodes | None,
    concentration: Concentration | None,
) -> Iterator[str | None]:
    """Yields a warning or None for each possible mistake, with those that corrupt data first."""
    sizes = np.asarray(Ranked(store, drawable=False).sizes)
    yield reset_warning(counters)
    for name, field in fields.items():
        yield _non_finite(name, field, sizes, store)
    yield _rejected(store, counters.refused)
    yield _no_starts(store, counters)
    yield concentration and _priorities(concentration)
    if stored is not None:
        yield _evicted(store, int(counters.evicted.sum()))
        yield memory_warning(store, _safe_episode_length(stored))


def _non_finite(name: str, field: Field, sizes: NDArray[np.int32], store: Store) -> str | None:
    if field.first_non_finite is None:
        return None
    (position, is_next_obs), ends = field.first_non_finite, sizes.cumsum()
    env = int(ends.searchsorted(position, side="right"))
    unit, rank = (
        "transition" if isinstance(store, Buffer) else "item",
        position - ends[env] + sizes[env],
    )
    place, write = (
        f"{unit} {rank:,} of environment {env}, where 0 is the oldest stored {unit}",
        "add",
    )
    if isinstance(store, Pool):
        place, write = f"item {rank:,} of those that peek returns", "insert"
    warning = (
        f"{name} has {field.non_finite:,} NaN or infinite value{'s' * (field.non_finite > 1)}. The "
        f"first is in {'the next_obs of ' * is_next_obs}{place}. A target or loss that uses such a "
        f"value is not finite either. Look for a division by zero, or a simulator or network that "
        f"diverged, and pass mask= to {write} to leave such steps out."
    )
    limits = jnp.finfo(field.spec.dtype)
    if float(limits.max) < 1e38:
        warning += (
            f" The cause may also be an overflow, because {field.spec.dtype} stores nothing above "
            f"{float(limits.max):,g}. In that case, scale the values down or store them as float32."
        )
    return warning


def _rejected(store: Buffer | Ring | Pool, refused: NDArray[np.int64]) -> str | None:
    """Lists the causes of `stats(store).refused` that are possible for this buffer or ring.

    One counter serves all causes, because more counters would cost every training step. The
    buffer's options rule out most of the causes.
    """
    if not refused.any():
        return None
    metadata, causes = Metadata(store), []
    if metadata.prioritized:
        causes.append("a NaN or infinite priority (check your TD errors)")
    if metadata.scored:
        causes.append("a NaN score (check how you compute it)")
    if isinstance(store, Ring):
        causes.append("a push to a full ring (pop more often, or raise the capacity)")
    elif metadata.has_episodes and metadata.spec.discount is not None:
        causes.append("a NaN or infinite discount (check how you compute it)")
    spec = metadata.spec
    if metadata.has_episodes:
        spec = spec.replace(terminated=None, truncated=None)
    dtypes = {leaf.dtype for leaf in jax.tree.leaves(spec)}
    integers = [x for x in dtypes if x == np.bool_ or jnp.issubdtype(x, jnp.integer)]
    # JAX's default integer can overflow only from an unsigned one, which is rare. It is therefore
    # named only if nothing else explains the count.
    narrow = [x for x in integers if x != jax.dtypes.canonicalize_dtype(int)]
    if suspects := narrow or ([] if causes or metadata.shards else integers):
        names = " or ".join(sorted(map(str, suspects)))
        causes.append(f"an integer that does not fit {names} (give the example a wider dtype)")
    if metadata.shards:
        causes.append("an update that reached the wrong shard (keep a batch's rows in their order)")
    count = int(refused.sum())
    warning = f"{count:,} input{'s were' if count > 1 else ' was'} rejected in compiled code."
    return f"{warning} The likely cause is {', or '.join(causes)}." if causes else warning


def _no_starts(store: Buffer | Ring | Pool, counters: Counters) -> str | None:
    # A buffer that is still filling may simply not have completed a sequence yet.
    was_full = counters.overwritten.any() or counters.evicted.any()
    starts, sizes = (np.asarray(Ranked(store, drawable=x).sizes) for x in (True, False))
    if starts.any() or not (was_full and sizes.any()) or isinstance(store, Ring):
        return None
    return (
        f"Nothing can be sampled, because no stored step is allowed by {Metadata(store).starts}. "
        f"If the episodes are shorter than its sequences, lower its length or pass "
        f"cross_episodes=True. If it needs whole episodes, raise the capacity."
    )


def _priorities(concentration: Concentration) -> str | None:
    candidates, effective_size = concentration.candidates, concentration.effective_size
    if candidates and not effective_size:
        return (
            "Nothing can be sampled, because every priority is 0. Give Prioritized an epsilon "
            "above 0."
        )
    if effective_size >= _CONCENTRATED_SHARE * candidates:
        return None
    return (
        f"The priorities are so concentrated that batches vary as if the buffer stored only "
        f"{effective_size:,.0f} of its {candidates:,} transitions. A few TD errors are probably "
        f"far larger than the rest. Clip the errors that you pass to update_priorities, or lower "
        f"Prioritized's alpha."
    )


def _evicted(store: Buffer | Ring | Pool, evicted: int) -> str | None:
    if not evicted:
        return None
    return (
        f"The buffer has evicted {evicted:,} transitions before it was full, because episodes were "
        f"shorter than its min_episode_length of {Metadata(store).min_episode_length:,}. Pass a "
        f"lower min_episode_length to init. With 1, the buffer always fills."
    )


def _safe_episode_length(stored: Episodes) -> int:
    """Returns a `min_episode_length` with which episodes like the stored ones fill the buffer."""
    lengths = stored.length[stored.whole]
    if not len(lengths):
        return LONG_EPISODE
    # Eviction depends on the average length, so half of the average leaves a margin.
    return min(max(int(lengths.min()), int(lengths.mean()) // 2), LONG_EPISODE)
