"""Checks that a checkpoint's manifest agrees with itself and with the saved data.

The manifest is the JSON file that describes a checkpoint. A correct checksum shows that the
manifest has not changed since it was written, but not that its entries make sense together.
"""

import functools
import itertools

import jax
import numpy as np

from jaxreplay.io.parts import Table, count_rows
from jaxreplay.io.structure import Json
from jaxreplay.storage import Extent, Metadata, Store, export_rows

# This text begins the error for a checkpoint whose JSON description contradicts itself or the saved
# arrays. `load` puts "Cannot load <path>: " in front of it.
DISAGREES = "the checkpoint is damaged, because its manifest disagrees with itself or the data:"


def check_groups(firsts: list[int], counts: list[int], streams: int) -> None:
    """Raises ValueError unless the checkpoint has the data of every environment exactly once.

    Each device saved a consecutive range of environments. Range `i` starts at environment number
    `firsts[i]`, and has `counts[i]` environments. `streams` is the total number of environments.
    """
    if [*firsts, streams] != [0, *itertools.accumulate(counts)]:
        raise ValueError(
            f"{DISAGREES} groups of {counts} environments, starting at {firsts}, do not cover the "
            f"{streams} environments exactly."
        )


def check_options(empty: Store, streams: Table) -> None:
    """Raises ValueError unless the saved counters `streams` are those that `empty` has too."""
    metadata = Metadata(empty)
    for column, needed in [
        ("observations", metadata.has_episodes),
        ("starts", bool(metadata.starts)),
        ("seen", metadata.rule is not None),
        ("alpha", metadata.prioritized),
    ]:
        if needed != (column in streams):
            raise ValueError(
                f"{DISAGREES} the options and the data disagree on whether there is {column!r}."
            )


def check_rows(table: str, rows: int, sizes: np.ndarray) -> None:
    """Raises ValueError unless a table has as many `rows` as the sum of `sizes`."""
    if rows != sizes.sum():
        raise ValueError(
            f"{DISAGREES} the table {table!r} has {rows} rows, but should have {sizes.sum()}."
        )


def check_blocks(table: str, blocks: Table, parts: list[Json], sizes: np.ndarray) -> None:
    """Raises ValueError unless a table's block list agrees with its parts and with `sizes`."""
    check_rows(table, blocks["rows"].sum(), sizes)
    lengths = np.array([*map(count_rows, parts)])
    if (
        np.unique(blocks["part"]).tolist() != [*range(len(parts))]
        or (blocks["offset"] + blocks["rows"] > lengths[blocks["part"]]).any()
    ):
        raise ValueError(f"{DISAGREES} the table {table!r} has other parts than its blocks need.")


def check_table(
    empty: Store, table: str, parts: list[Json], extent: Extent, has_format_3: bool
) -> None:
    """Raises ValueError unless some saved data fits into the new buffer or ring `empty`.

    The data must not exceed the capacity, and must have the shapes and dtypes that `empty` stores.

    Args:
        empty: The buffer or ring that the data is about to be loaded into.
        table: Which kind of data to check, such as "items" or "observations".
        parts: The JSON records of the files that one device saved for this kind of data.
        extent: How many entries of this kind each environment saved, and has room for.
        has_format_3: False if the checkpoint has format 1 or 2.
    """
    if extent.sizes.max() > extent.slots:
        raise ValueError(
            f"{DISAGREES} an environment has {extent.sizes.max()} {table}, but its capacity is "
            f"{extent.slots}."
        )
    one = np.zeros(1, np.int32)
    columns = dict(jax.eval_shape(functools.partial(export_rows, table=table), empty, one, one))
    if table == "items" and not has_format_3:
        if "obs_slot" in columns:
            columns["observation"] = columns.pop("obs_slot")
        if Metadata(empty).prioritized:
            export = functools.partial(export_rows, table="priorities")
            columns |= jax.eval_shape(export, empty, one, one)
    expected = {name: (x.dtype.name, [*x.shape[1:]]) for name, x in columns.items()}
    for part in parts:
        found = {name: (x["dtype"], x["shape"][1:]) for name, x in part["columns"].items()}
        if found != expected:
            raise ValueError(
                f"{DISAGREES} the table {table!r} has the columns {found}, but should have "
                f"{expected}."
            )
