"""Draws the episodes and priorities of a buffer or ring, with `plot`."""

from __future__ import annotations

from typing import Any, TypeAlias

import jax
import numpy as np

from jaxreplay.aliases import ReplayLike
from jaxreplay.checks.packages import require
from jaxreplay.checks.scalars import is_real
from jaxreplay.inspection.episodes import Episodes, episodes
from jaxreplay.inspection.measure import measure_priorities, named
from jaxreplay.storage.printing import read_counters
from jaxreplay.storage.read import Cursor, Ranked, check_scannable, scan
from jaxreplay.storage.store import Buffer, Ring

Figure: TypeAlias = Any  # a `matplotlib.figure.Figure`; matplotlib is imported only when needed

_BINS = 40
_MAX_DOTS = 5000  # more dots would hide each other, and make an SVG or PDF file huge
_MAX_LINES = 10  # the number of colours in matplotlib's default cycle
_TIME_LABEL = "Steps added per environment"


def plot(buffer: Buffer | Ring | ReplayLike) -> Figure:
    """Draws a buffer's episode returns over time, its episode lengths and its priorities.

    Returns and lengths are those of the episodes that have ended and are stored from their first
    step. If there are no such episodes, the partly stored ones are drawn. The priorities are drawn
    only if the buffer has them. A ring has no episodes, so its figure shows its scalar fields over
    time and the number of items in each environment.

    This function needs matplotlib, from the `plot` extra, and cannot be called inside `jit`.

    Args:
        buffer: A buffer, a ring or a `host.Replay`. A buffer or ring may be sharded. For a pool,
            use `describe`.

    Returns:
        A `matplotlib.figure.Figure`. Save it with its `savefig` method, or pass it to your logger.
        It opens no window, and you do not have to close it.

    Example:
        >>> step = jrp.Transition(0.0, 0, 1.0, True, False, 1.0)
        >>> figure = jrp.plot(jrp.add(jrp.init(step, 8), step))
        >>> [axes.get_title() for axes in figure.axes]
        ['Episode returns', 'Episode lengths']
    """
    if isinstance(buffer, ReplayLike):
        return buffer._inspect(plot)
    check_scannable("plot", buffer, Buffer | Ring)
    prioritized = buffer._prioritized
    count = 2 + prioritized
    figure = require("matplotlib.figure", "plot").Figure((3.6 * count, 3), layout="constrained")
    panels = figure.subplots(1, count)
    sizes = np.asarray(Ranked(buffer, drawable=False).sizes)
    # Adding `offsets[env]` converts a count of stored steps, which runs through all environments,
    # to the number of steps that environment `env` had added by then.
    offsets = read_counters(buffer).added - sizes.cumsum()
    if isinstance(buffer, Buffer):
        _draw_episodes(panels[0], panels[1], episodes(buffer), offsets)
    else:
        _draw_scalars(panels[0], buffer, sizes, offsets)
        panels[1].stairs(sizes, np.arange(len(sizes) + 1) - 0.5, fill=True)
        panels[1].set(title="Stored items", xlabel="Environment", ylabel="Items")
        panels[1].locator_params(integer=True, min_n_ticks=1)
    if prioritized:
        _draw_priorities(panels[2], measure_priorities(buffer).priorities)
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
    return figure


def _draw_episodes(returns: Any, lengths: Any, stored: Episodes, offsets: Any) -> None:
    is_partial = len(stored.whole) > 0 and not stored.whole.any()
    chosen, note = stored.whole | is_partial, " (partly stored)" * is_partial
    returns.set(title=f"Episode returns{note}", xlabel=_TIME_LABEL, ylabel="Return")
    lengths.set(title=f"Episode lengths{note}", xlabel="Steps", ylabel="Episodes")
    if not chosen.any():
        return
    time = (stored.length.cumsum() + offsets[stored.env])[chosen]
    order = time.argsort(kind="stable")
    elements = list(np.ndindex(stored.reward.shape[1:]))[:_MAX_LINES]
    for number, element in enumerate(elements):
        values = stored.reward[(chosen, *element)][order]
        finite = np.isfinite(values)
        x, y, colour = time[order][finite], values[finite], f"C{number}"
        stride = max(-(-len(x) // _MAX_DOTS), 1)
        returns.plot(x[::stride], y[::stride], ".", color=colour, alpha=0.3, markersize=4)
        # Each point of the line is the mean of a group of episodes that ended at about one time.
        groups = np.linspace(0, len(x), min(len(x), _BINS), endpoint=False).astype(int)
        counts = np.diff(groups, append=len(x))
        means = (np.add.reduceat(each, groups) / counts for each in (x, y))
        returns.plot(*means, color=colour, label=f"reward{list(element)}")
    if len(elements) > 1:
        returns.legend(fontsize="small")
    length = stored.length[chosen]
    width = -(-(np.ptp(length) + 1) // _BINS)  # bins of a whole number of steps
    edges = np.arange(length.min(), length.max() + width + 1, width) - 0.5
    lengths.stairs(*np.histogram(length, edges), fill=True)
    lengths.locator_params(integer=True, min_n_ticks=1)


def _draw_scalars(panel: Any, ring: Ring, sizes: Any, offsets: Any) -> None:
    """Draws a line for each of a ring's scalar fields, averaged over the environments."""
    panel.set(title="Scalar fields", xlabel=_TIME_LABEL, ylabel="Mean")
    ends, used = sizes.cumsum(), sizes > 0
    if not used.any():
        return
    first, last = (ends - sizes + offsets)[used].min() + 1, (ends + offsets)[used].max()
    bins = min(last - first + 1, 5 * _BINS)
    totals: dict[str, Any] = {}  # for each field and bin: the count, and sums of times and values
    for positions, data in scan(ring, _read_scalars):
        time = positions + 1 + offsets[ends.searchsorted(positions, side="right")]
        which = (time - first) * bins // (last - first + 1)
        for name, values in data.items():
            finite = np.isfinite(values := values.astype(np.float64))
            weights = None, time[finite], values[finite]
            sums = np.stack([np.bincount(which[finite], each, bins) for each in weights])
            totals[name] = totals.get(name, 0) + sums
    for name, sums in totals.items():
        counts, times, values = sums[:, sums[0] > 0]
        panel.plot(times / counts, values / counts, ".-", markersize=2, label=name)
    if totals:
        panel.legend(fontsize="small")


def _read_scalars(at: Cursor) -> dict[str, jax.Array]:
    fields = named(at.as_added(), is_transition=False).items()
    return dict([(name, x) for name, x in fields if x.ndim == 1 and is_real(x.dtype)][:_MAX_LINES])


def _draw_priorities(panel: Any, priorities: Any) -> None:
    # Priorities span several orders of magnitude. A logarithmic axis has no place for 0, so the
    # label counts the zeros.
    logarithms = np.log10(priorities[priorities > 0], dtype=np.float64)
    zeros = len(priorities) - len(logarithms)
    label = f"Priority ({zeros:,} zeros are not shown)" if zeros else "Priority"
    panel.set(title="Priorities", xlabel=label, ylabel="Count")
    if len(logarithms):
        limits = logarithms.min() - 0.1, logarithms.max() + 0.1
        counts, edges = np.histogram(logarithms, _BINS, limits)
        panel.stairs(counts, 10**edges, fill=True)
        panel.set_xscale("log")
