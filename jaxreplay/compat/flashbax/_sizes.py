"""Validates the arguments of the `make_*` functions, and computes a buffer's sizes from them."""

import math
from typing import Any, NamedTuple

from jaxreplay.checks.scalars import whole_number

# Over all environments. The nodes of a larger sum tree could not be numbered with an int32.
_MOST_STEPS = 2**30


class Sizes(NamedTuple):
    """The validated sizes of one buffer.

    Attributes:
        rows: The number of environments.
        row_length: The number of steps that can be stored for each environment.
        minimum: The number of steps that each environment needs before `can_sample` is true.
        batch_size: The number of sequences in a sample.
        length: The number of steps in a sampled sequence.
        period: The number of steps between the positions where sequences can start.
    """

    rows: int
    row_length: int
    minimum: int
    batch_size: int
    length: int
    period: int = 1


def of_trajectories(
    add_batch_size: int,
    sample_batch_size: int,
    sample_sequence_length: int,
    period: int,
    min_length_time_axis: int,
    max_size: int | None,
    max_length_time_axis: int | None,
) -> Sizes:
    if (max_size is None) == (max_length_time_axis is None):
        raise ValueError("Pass one of max_size and max_length_time_axis, and not both.")
    rows, row_length = rows_and_length(add_batch_size, max_size, max_length_time_axis)
    length = within(row_length, "sample_sequence_length", sample_sequence_length)
    minimum = max(
        within(row_length, "min_length_time_axis", steps_for(min_length_time_axis), 0), length
    )
    batch_size = whole_number("sample_batch_size", sample_batch_size)
    return Sizes(rows, row_length, minimum, batch_size, length, whole_number("period", period))


def of_pairs(
    max_length: int, min_length: int, sample_batch_size: int, add_batch_size: int | None
) -> Sizes:
    total = whole_number("max_length", max_length)
    rows, row_length = rows_and_length(1 if add_batch_size is None else add_batch_size, total, None)
    minimum = max(whole_number("min_length", min_length, 0) // rows + 1, 2)
    if minimum > row_length:
        raise ValueError(
            f"max_length is {total}, and must be at least {minimum * rows}: each of the {rows} "
            f"rows needs two steps, and one more than its share of min_length."
        )
    return Sizes(
        rows, row_length, minimum, within(total, "sample_batch_size", sample_batch_size), 2
    )


def of_items(max_length: int, min_length: int, sample_batch_size: int) -> Sizes:
    _, row_length = rows_and_length(1, whole_number("max_length", max_length), None)
    minimum = max(within(row_length, "min_length", min_length, least=0), 1)
    return Sizes(
        1, row_length, minimum, within(row_length, "sample_batch_size", sample_batch_size), 1
    )


def rows_and_length(
    add_batch_size: int, max_size: int | None, max_length_time_axis: int | None
) -> tuple[int, int]:
    rows = whole_number("add_batch_size", add_batch_size)
    if max_size is None:
        row_length = whole_number("max_length_time_axis", max_length_time_axis)
    else:
        row_length = whole_number("max_size", max_size) // rows
    if rows * row_length > _MOST_STEPS:
        raise ValueError(
            f"{rows * row_length:,} steps are past the drop-in's limit of 2**30. "
            f"jaxreplay.init_ring takes up to 2**31 - 1."
        )
    return rows, row_length


def steps_for(minimum: Any) -> int:
    """Rounds up a number of steps, which programs often compute as `min_length / num_envs`."""
    return math.ceil(minimum) if isinstance(minimum, float) and math.isfinite(minimum) else minimum


def within(row_length: int, name: str, value: int, least: int = 1) -> int:
    number = whole_number(name, value, least)
    check_fits(row_length, name, number)
    return number


def check_fits(row_length: int, name: str, steps: int) -> None:
    if steps > row_length:
        raise ValueError(f"{name} is {steps}, but the buffer holds only {row_length} steps.")
