"""Maps the sequences in a prioritised buffer to the leaves of its sum tree.

The code calls a sequence of consecutive steps a *window*, and one environment's storage a *row*. A
sequence can start at every `period`-th position of a row. Its priority is kept in the same leaf of
the sum tree as in flashbax:

    leaf = environment * sequences_per_environment + position // period
"""

import jax
import jax.numpy as jnp

from jaxreplay.compat.flashbax.core.extent import Extent, Fields
from jaxreplay.compat.flashbax.core.tree import WindowShape
from jaxreplay.runtime.indexing import divide, wrap_backward, wrap_forward


class Windows:
    def __init__(self, state: Fields, shape: WindowShape) -> None:
        self._length, self._period = shape
        self._extent = extent = Extent.of(state)
        self._per_row = extent.max_length // shape.period
        self.leaves = extent.rows * self._per_row

    def locate(self, leaf: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Finds the sequence whose priority is kept in the sum tree's leaf number `leaf`.

        Returns `(env, start, stored)`:

        - `env` is the sequence's environment.
        - `start` is the position of its first step.
        - `stored` is true if all its steps are in the buffer.
        """
        row, number = divide(leaf, self._per_row)
        start = number * self._period
        stored = self._extent.has_window(start, self._length) & (leaf < self.leaves)
        return jnp.minimum(row, self._extent.rows - 1), start, stored

    def stored_leaf(self, leaf: jax.Array) -> jax.Array:
        """Returns `leaf` where it stands for a sequence whose steps are all stored, and else -1."""
        return jnp.where((leaf >= 0) & self.locate(jnp.maximum(leaf, 0))[2], leaf, -1)

    def changed_by_newest(self, count: int) -> tuple[jax.Array, jax.Array]:
        """Finds the sequences whose priorities must be reset after an `add` of `count` steps.

        A sequence needs this if the new steps completed it or overwrote part of it.

        Returns `(leaves, stored)`, both of shape `[environments, n]`:

        - `leaves` has the sequences' leaf numbers in the sum tree, padded with -1.
        - `stored` is true if a sequence is complete, and so can be sampled.
        """
        if self._length - 1 <= count:
            starts = self._starts_before_head(count + self._length - 1, 0)
        else:
            # The add changes two separate groups of sequences: the ones it completed, and the ones
            # it began to overwrite. Sequences that start between the two groups stay incomplete, so
            # skip them.
            runs = [self._starts_before_head(count, gap) for gap in (self._length - 1, 0)]
            starts = jnp.concatenate(runs)
        first_leaves = jnp.arange(self._extent.rows, dtype=jnp.int32) * self._per_row
        leaves = jnp.where(
            starts[None] >= 0, first_leaves[:, None] + starts[None] // self._period, -1
        )
        stored = self._extent.has_window(starts, self._length)
        return leaves, jnp.broadcast_to(stored, leaves.shape)

    def _starts_before_head(self, span: int, gap: int) -> jax.Array:
        """Lists the allowed sequence starts among `span` recently written positions.

        Those positions end `gap` steps before `head`, the next position to be written. A sequence
        can start only at a multiple of the period. The result is padded with -1 to a fixed length.
        """
        max_length = self._extent.max_length
        span = min(span, max_length)
        first = wrap_backward(self._extent.head, (span + gap) % max_length, max_length)
        first_number = jnp.minimum(-(-first // self._period), self._per_row)
        later = jnp.arange(min(-(-span // self._period), self._per_row), dtype=jnp.int32)
        starts = wrap_forward(first_number, later, self._per_row) * self._period
        return jnp.where(wrap_backward(starts, first, max_length) < span, starts, -1)
