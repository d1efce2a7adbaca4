"""`RateLimit`, and the counters that decide whether a call may go ahead under it."""

from __future__ import annotations

import dataclasses
import math
from fractions import Fraction
from typing import Literal, TypeAlias

from jaxreplay.checks import scalars

Side: TypeAlias = Literal["add", "sample"]


@dataclasses.dataclass(frozen=True)
class RateLimit:
    """Makes a `Replay` keep a fixed ratio between what is sampled and what is added.

    Without a limit, that ratio depends on how fast your actors and your learner happen to run. With
    a limit, the side that is ahead waits for the other.

    Sampling first waits until `min_size` transitions have been added. From then on, a call waits if
    it would take the following difference further than `tolerance` from zero:

        rows sampled - samples_per_insert * (transitions added - min_size)

    A row is one transition of a batch, or one whole sequence. Waiting calls go ahead in order.
    While there is nothing to sample, as before a `Starts` has a whole sequence, the learner waits
    and the actors go on. The learner does not have to catch up with those extra steps.

    Attributes:
        samples_per_insert: The number of rows to sample for each added transition. One batch of 32
            for every 4 transitions is a ratio of 8.
        min_size: The number of transitions to add before sampling begins.
        tolerance: How many rows the learner may be ahead or behind. Make it at least the batch
            size, and at least `samples_per_insert` times the transitions in one call of `add` or
            `extend`. A larger tolerance lets actors and the learner run at the same time.

    Example:
        >>> limit = jrp.host.RateLimit(8, min_size=1, tolerance=64)
        >>> step = jrp.Transition(0.0, 0, 1.0, False, False, 1.0)
        >>> with jrp.host.Replay(step, 100, rate_limit=limit) as replay:
        ...     replay.add(step)
        ...     replay.sample(64).obs.shape  # another batch would now wait for 8 transitions
        (64,)
    """

    samples_per_insert: float
    min_size: int = dataclasses.field(kw_only=True)
    tolerance: float = dataclasses.field(kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "min_size", scalars.whole_number("min_size", self.min_size, 0))
        for name in ("samples_per_insert", "tolerance"):
            value = float(scalars.scalar(name, getattr(self, name)))
            if value == 0:
                raise ValueError(f"{name} must be more than 0.")
            object.__setattr__(self, name, value)


def check_rate_limit(limit: RateLimit | None) -> RateLimit | None:
    if limit is not None:
        example = "RateLimit(8, min_size=1000, tolerance=256)"
        scalars.instance("rate_limit", limit, RateLimit, example)
    return limit


class Balance:
    """Counts added transitions and sampled rows, and compares them with a `RateLimit`.

    The `stored` transitions came from a checkpoint or a dataset. They count towards `min_size`, but
    the learner does not have to catch up with the rest.
    """

    def __init__(self, limit: RateLimit, stored: int) -> None:
        self._limit = limit
        # Fractions are exact. In floats, 30 transitions at a ratio of 0.1 would exceed 3 rows.
        self._ratio, self._tolerance = map(_fraction, (limit.samples_per_insert, limit.tolerance))
        self._counts = {"add": min(stored, limit.min_size), "sample": 0}
        self._smallest = {"add": math.inf, "sample": math.inf}

    def announce(self, call: Side, count: int) -> None:
        """Notes a call for `count` transitions or rows, and raises if it could never go ahead."""
        rows = Fraction(count)
        if call == "add":
            rows = self._ratio * (count - max(self._limit.min_size - self._counts["add"], 0))
        if rows > 2 * self._tolerance:
            request = f"Sampling {count:,} rows" if call == "sample" else f"Adding {count:,} steps"
            raise ValueError(
                f"{request} at once would wait forever under {self._limit}, because it changes "
                f"the balance by {float(rows):g} rows, which is more than twice the tolerance. "
                f"Raise tolerance to at least {float(rows):g}, or {call} fewer at a time."
            )
        self._smallest[call] = min(self._smallest[call], count)

    def admits(self, call: Side, count: int) -> bool:
        """Returns whether the call may go ahead now."""
        surplus = self._counts["add"] - self._limit.min_size
        ahead = self._counts["sample"] - self._ratio * surplus
        if call == "sample":
            return surplus >= 0 and ahead + count <= self._tolerance
        # Below `min_size` nobody can sample, so an actor that waited would never wake up.
        return surplus < 0 or ahead - self._ratio * count >= -self._tolerance

    def deadlock(self) -> ValueError | None:
        """Returns an error if not even the smallest calls so far could go ahead."""
        steps, rows = int(self._smallest["add"]), int(self._smallest["sample"])
        if self.admits("add", steps) or self.admits("sample", rows):
            return None
        return ValueError(
            f"Adding {steps:,} steps and sampling {rows:,} rows would wait for each other forever "
            f"under {self._limit}. Raise tolerance to at least "
            f"{float(max(self._ratio * steps, Fraction(rows))):g}."
        )

    def record(self, call: Side, count: int) -> None:
        self._counts[call] += count

    def __str__(self) -> str:
        return (
            f"Under {self._limit}, {self._counts['add']:,} transitions have been added and "
            f"{self._counts['sample']:,} rows sampled."
        )


def _fraction(value: float) -> Fraction:
    return Fraction(value).limit_denominator(10**12)
