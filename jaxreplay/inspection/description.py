"""Summarizes the contents of a buffer, ring or pool as a table, with `describe`."""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxreplay.aliases import Replay
from jaxreplay.checks.arrays import format_bytes, size_of
from jaxreplay.inspection.concentration import Concentration, measure_priorities
from jaxreplay.inspection.diagnosis import diagnose
from jaxreplay.inspection.episode_table import Episodes, episodes
from jaxreplay.inspection.fields import Field, measure_fields
from jaxreplay.storage import (
    Buffer,
    Counters,
    Cursor,
    Metadata,
    Pool,
    Ranked,
    Ring,
    check_scannable,
    large_arrays,
    read_counters,
    scan,
)

_WIDTH = 88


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


def describe(buffer: Buffer | Ring | Pool | Replay) -> Description:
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
    if isinstance(buffer, Replay):
        return buffer._inspect(describe)  # noqa: SLF001
    check_scannable("describe", buffer)
    counters, sizes = read_counters(buffer), np.asarray(Ranked(buffer, drawable=False).sizes)
    stored = episodes(buffer) if isinstance(buffer, Buffer) else None
    fields = measure_fields(buffer, stored)
    has_priorities = Metadata(buffer).prioritized and sizes.any()
    concentration = measure_priorities(buffer) if has_priorities else None
    sections = [_overview(buffer, sizes, counters), _field_table(buffer, fields)]
    if stored is not None:
        sections.append(_episode_lines(stored))
    if isinstance(buffer, Pool):
        sections.append(_eviction_lines(buffer))
    if concentration is not None:
        sections.append(_priority_lines(concentration))
    warnings = diagnose(buffer, counters, fields, stored, concentration)
    return Description("\n\n".join(map("\n".join, sections)), tuple(filter(None, warnings)))


def _overview(store: Buffer | Ring | Pool, sizes: Any, counters: Counters) -> Iterator[str]:
    size, unit = sizes.sum(), "transitions" if isinstance(store, Buffer) else "items"
    yield (
        f"{type(store).__name__}: {size:,} of {store.capacity:,} {unit} "
        f"({100 * int(size) // store.capacity}% full), {format_bytes(Metadata(store).nbytes)}"
    )
    if len(sizes) > 1:
        low, high = sizes.min(), sizes.max()
        each = f"{low:,}" if low == high else f"{low:,} to {high:,}"
        yield f"Environments: {len(sizes):,}, with {each} {unit} each"
    if Metadata(store).starts:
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
    arrays = large_arrays(store)
    priorities = size_of([arrays["priority tree"], arrays["priorities of starts"]])
    rest = Metadata(store).nbytes - priorities - sum(field.nbytes for field in fields.values())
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
    metadata = Metadata(pool)
    yield f"Eviction rule: {metadata.rule}"
    if metadata.scored and (chunks := [chunk for _, chunk in scan(pool, Cursor.score)]):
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
