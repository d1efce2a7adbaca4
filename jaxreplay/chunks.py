"""How much data is in memory at once, wherever the host goes through a buffer or a dataset."""

MAX_BYTES, MAX_ROWS = 32 * 2**20, 2**15


def rows_per_chunk(row_bytes: int) -> int:
    """Returns how many rows to convert at once. They are in memory twice, before and after."""
    return max(min(MAX_BYTES // max(2 * row_bytes, 1), MAX_ROWS), 1)
