"""`describe`, which summarizes the contents of a store as a table, with warnings."""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxreplay.aliases import ReplayLike
from jaxreplay.checks.arrays import format_bytes, size_of
from jaxreplay.inspection.episodes import Episodes, episodes
from jaxreplay.inspection.measure import Concentration, Field, measure_fields, measure_priorities
from jaxreplay.storage.printing import (
    LONG_EPISODE,
    Counters,
    memory_warning,
    read_counters,
    reset_warning,
)
from jaxreplay.storage.read import Cursor, Ranked, check_scannable, scan
from jaxreplay.storage.store import Buffer, Pool, Ring, Store

_WIDTH = 88

# Priorities are reported if they sample like a uniform buffer with under this share of the data.
_CONCENTRATED_SHARE = 0.01


@dataclasses.dataclass(frozen=True, repr=False)
class Description:
    """The result of `describe`. Print it to see a table of the contents, and then the warnings.

    The wording is meant for people, and may change in any release. For numbers that a program can
    use, call `episodes` and `stats`.

    Attributes:
        warnings: A tuple of strings, one for each likely mistake, with its cause and its fix. The
            tuple is empty for a healthy buffer.

    Example:
        >>> step = jrp.Transition(0.0, 0, 1.0, False, False, 1.0)
        >>> jrp.describe(jrp.add(jrp.init(step, 8), step)).warnings
        ()
    """

    _table: str
    warnings: tuple[str, ...]

    def __repr__(self) -> str:
        warnings = [
            textwrap.fill(f"Warning: {text}", _WIDTH, subsequent_indent="  ")
            for text in self.warnings
        ]
        return "\n\n".join([self._table, *(warnings or ["No warnings."])])


def describe(buffer: Buffer | Ring | Pool | ReplayLike) -> Description:
    """Summarizes what a buffer, ring or pool contains, and warns about likely mistakes.

    The summary says how full the buffer is, and gives each field's memory, range and number of NaN
    or infinite values. It also covers a buffer's episodes, with their lengths, returns and endings,
    and a pool's scores. If there are priorities, it says how concentrated the samples are.

    This function copies all stored data to the host, 16 MiB at a time. It takes seconds for a
    large buffer, and cannot be called inside `jit`.

    Args:
        buffer: A buffer, ring, pool or `host.Replay`. A buffer or ring may be sharded.

    Returns:
        A `Description`, which prints as a table. Its `warnings` is a tuple of strings.

    Example:
        >>> step = jrp.Transition(0.0, 0, float("nan"), False, False, 1.0)
        >>> description = jrp.describe(jrp.add(jrp.init(step, 8), step))
        >>> description.warnings[0].partition(".")[0]
        'reward has 1 NaN or infinite value'
    """
    if isinstance(buffer, ReplayLike):
        return buffer._inspect(describe)
    check_scannable("describe", buffer)
    counters, sizes = read_counters(buffer), np.asarray(Ranked(buffer, drawable=False).sizes)
    stored = episodes(buffer) if isinstance(buffer, Buffer) else None
    fields = measure_fields(buffer, stored)
    has_priorities = buffer._prioritized and sizes.any()
    concentration = measure_priorities(buffer) if has_priorities else None
    sections = [_overview(buffer, sizes, counters), _field_table(buffer, fields)]
    if stored is not None:
        sections.append(_episode_lines(stored))
    if isinstance(buffer, Pool):
        sections.append(_eviction_lines(buffer))
    if concentration is not None:
        sections.append(_priority_lines(concentration))
    warnings = _diagnose(buffer, counters, fields, stored, concentration)
    return Description("\n\n".join(map("\n".join, sections)), tuple(filter(None, warnings)))


def _overview(store: Buffer | Ring | Pool, sizes: Any, counters: Counters) -> Iterator[str]:
    size, unit = sizes.sum(), f"{store._unit}s"
    yield (
        f"{type(store).__name__}: {size:,} of {store.capacity:,} {unit} "
        f"({100 * int(size) // store.capacity}% full), {format_bytes(store._nbytes)}"
    )
    if len(sizes) > 1:
        low, high = sizes.min(), sizes.max()
        each = f"{low:,}" if low == high else f"{low:,} to {high:,}"
        yield f"Environments: {len(sizes):,}, with {each} {unit} each"
    if store._starts_option:
        yield f"Allowed starts: {np.asarray(Ranked(store, drawable=True).sizes).sum():,}"
    events = {"added": counters.added, "overwritten": counters.overwritten}
    if isinstance(store, Buffer):
        events |= {"evicted": counters.evicted, "unflagged resets": counters.breaks}
    if isinstance(store, Pool):
        events = {
            "seen": counters.added,
            "replaced": counters.overwritten,
            "dropped": counters.evicted,
        }
    events["rejected"] = counters.refused
    yield "So far: " + ", ".join(f"{count.sum():,} {name}" for name, count in events.items())


def _field_table(store: Buffer | Ring | Pool, fields: dict[str, Field]) -> Iterator[str]:
    rows = [["field", "type", "memory", "min", "max", "non-finite"]]
    for name, field in fields.items():
        kind = f"{field.spec.dtype}{list(field.spec.shape)}"
        limits = _number(field.low), _number(field.high)
        rows.append([name, kind, format_bytes(field.nbytes), *limits, f"{field.non_finite:,}"])
    arrays = store._large_arrays
    priorities = size_of([arrays["priority tree"], arrays["priorities of starts"]])
    rest = store._nbytes - priorities - sum(field.nbytes for field in fields.values())
    for name, nbytes in {"(priorities)": priorities, "(bookkeeping)": rest}.items():
        if nbytes:
            rows.append([name, "", format_bytes(nbytes), "", "", ""])
    return _aligned(rows, text_columns=2)


def _episode_lines(stored: Episodes) -> Iterator[str]:
    terminated, truncated = stored.terminated.sum(), stored.truncated.sum()
    total, whole = len(stored.length), stored.whole
    yield (
        f"Episodes: {total:,} ({terminated:,} terminated, {truncated:,} truncated, "
        f"{total - terminated - truncated:,} still running)"
    )
    if not total:
        return
    # The lengths and returns of partly stored episodes would bias the statistics, so those episodes
    # are shown only if there are no others.
    chosen, label = (whole, "whole") if whole.any() else (~whole, "partly stored")
    series: dict[str, Any] = {"length": stored.length[chosen]}
    for element in np.ndindex(stored.reward.shape[1:]):
        series[f"return{list(element) or ''}"] = stored.reward[(chosen, *element)]
    rows = [[f"{chosen.sum():,} {label}", "min", "median", "mean", "max"]]
    for name, values in series.items():
        finite = values[np.isfinite(values)]
        measures: list[Any] = [np.min, np.median, np.mean, np.max]
        rows.append([name, *(_number(f(finite).item() if len(finite) else None) for f in measures)])
    yield from _aligned(rows, text_columns=1)


def _eviction_lines(pool: Pool) -> Iterator[str]:
    yield f"Eviction rule: {pool._rule}"
    if pool._scores and (chunks := [chunk for _, chunk in scan(pool, Cursor.score)]):
        # "lower" picks stored scores. Averaging two of them could give NaN if they are infinite.
        values = np.quantile(np.concatenate(chunks), [0, 0.5, 1], method="lower")
        yield "Scores: min {}, median {}, max {}".format(*(_number(float(x)) for x in values))


def _priority_lines(concentration: Concentration) -> Iterator[str]:
    values = concentration.priorities
    low, median, high = (_number(float(x)) for x in np.quantile(values, [0, 0.5, 1]))
    yield f"Priorities: min {low}, median {median}, max {high}"
    if concentration.effective_size:
        yield (
            f"The likeliest {concentration.top_count:,} of {concentration.candidates:,} get "
            f"{concentration.top_share:.1%} of the samples. The effective sample size is "
            f"{concentration.effective_size:,.0f}."
        )


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def _aligned(rows: list[list[str]], text_columns: int) -> Iterator[str]:
    """Yields a table's lines, with the first `text_columns` aligned left and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            cell.ljust(width) if column < text_columns else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        yield "  ".join(cells).rstrip()


def _diagnose(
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
        store._unit,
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
    causes = []
    if store._prioritized:
        causes.append("a NaN or infinite priority (check your TD errors)")
    if isinstance(store, Pool) and store._scores:
        causes.append("a NaN score (check how you compute it)")
    if isinstance(store, Ring):
        causes.append("a push to a full ring (pop more often, or raise the capacity)")
    elif store._has_episodes and store._spec.discount is not None:
        causes.append("a NaN or infinite discount (check how you compute it)")
    spec = store._spec
    if store._has_episodes:
        spec = spec.replace(terminated=None, truncated=None)
    dtypes = {leaf.dtype for leaf in jax.tree.leaves(spec)}
    integers = [x for x in dtypes if x == np.bool_ or jnp.issubdtype(x, jnp.integer)]
    # JAX's default integer can overflow only from an unsigned one, which is rare. It is therefore
    # named only if nothing else explains the count.
    narrow = [x for x in integers if x != jax.dtypes.canonicalize_dtype(int)]
    if suspects := narrow or ([] if causes or store._shards else integers):
        names = " or ".join(sorted(map(str, suspects)))
        causes.append(f"an integer that does not fit {names} (give the example a wider dtype)")
    if store._shards:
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
        f"Nothing can be sampled, because no stored step is allowed by {store._starts_option}. "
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


def _evicted(store: Any, evicted: int) -> str | None:
    if not evicted:
        return None
    return (
        f"The buffer has evicted {evicted:,} transitions before it was full, because episodes were "
        f"shorter than its min_episode_length of {store._min_episode_length:,}. Pass a "
        f"lower min_episode_length to init. With 1, the buffer always fills."
    )


def _safe_episode_length(stored: Episodes) -> int:
    """Returns a `min_episode_length` with which episodes like the stored ones fill the buffer."""
    lengths = stored.length[stored.whole]
    if not len(lengths):
        return LONG_EPISODE
    # Eviction depends on the average length, so half of the average leaves a margin.
    return min(max(int(lengths.min()), int(lengths.mean()) // 2), LONG_EPISODE)
