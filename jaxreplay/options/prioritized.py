"""The options of prioritized replay."""

from __future__ import annotations

from flax import struct

from jaxreplay.aliases import Scalar


class Prioritized(struct.PyTreeNode):
    """Given to `init`, makes draws proportional to `max(abs(priority) + epsilon, floor) ** alpha`.

    Each option is a scalar of at least 0. It may be traced at `init`, and is fixed from then on.

    Attributes:
        alpha: How strongly priorities count; 0 is uniform.
        epsilon: A baseline, so that a transition with no error can still be drawn.
        floor: The least priority. With `floor=1, epsilon=0` this is loss-adjusted replay (LAP).

    Example:
        >>> step = jrp.Transition(0.0, 0, 1.0, False, False, 0.0)
        >>> buffer = jrp.init(step, 8, priority=jrp.Prioritized(alpha=1.0, epsilon=0.0))
        >>> buffer = jrp.add(jrp.add(buffer, step, priority=1.0), step, priority=3.0)
        >>> sorted(jrp.draw(buffer, jax.random.key(0), 4).probability.tolist())
        [0.25, 0.75, 0.75, 0.75]
    """

    alpha: Scalar = 0.6
    epsilon: Scalar = 1e-6
    floor: Scalar = 0.0
