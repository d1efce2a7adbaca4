"""The options of prioritized replay."""

from __future__ import annotations

from flax import struct

from jaxreplay.aliases import Scalar


class Prioritized(struct.PyTreeNode):
    """The options of prioritized replay, the `priority` of `init`, `init_ring` or `init_pool`.

    A transition is sampled with a probability that is proportional to its scaled priority,
    `max(abs(priority) + epsilon, floor) ** alpha`.

    Each option is a scalar of at least 0. An option may be traced when you create the buffer, for
    example to try several values of `alpha` with `jax.vmap`. It cannot change afterwards.

    Attributes:
        alpha: How strongly priorities affect sampling. With 0, sampling is uniform.
        epsilon: A small number that is added to every priority, so that a transition with an error
            of 0 can still be sampled.
        floor: A lower bound on every priority. `floor=1, epsilon=0` gives loss-adjusted prioritized
            replay (LAP).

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
