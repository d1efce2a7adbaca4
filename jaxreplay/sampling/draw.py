"""Choosing transitions at random."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from jaxreplay.checks import options
from jaxreplay.records import Draw
from jaxreplay.sampling.uniform import draw_uniform
from jaxreplay.storage.state import Buffer, check_buffer


def draw(
    buffer: Buffer,
    key: jax.Array,
    batch_size: int | Sequence[int],
    *,
    beta: Any = 1.0,
    uniform: bool = False,
) -> Draw:
    """Chooses transitions, with replacement, for a view such as `transitions` to read.

    Every transition held is equally likely, the newest included, however they are spread over
    the environments. From an empty buffer every row is invalid.

    Args:
        buffer: From `init`.
        key: One PRNG key, typed or legacy.
        batch_size: An int or a shape: `(members, 256)` gives each member its own batch. Static.
        beta: The exponent of the importance weights, a scalar that may be traced. A uniform
            draw's weights are 1 whatever it is.
        uniform: Draw uniformly, even from a buffer with priorities.

    Returns:
        A `Draw` whose fields have the shape `batch_size`.

    Example:
        >>> step = jrp.Transition(0.0, 0, 1.0, False, False, 1.0)
        >>> buffer = jrp.add(jrp.add(jrp.init(step, 8), step), step)
        >>> jrp.draw(buffer, jax.random.key(0), (2, 3)).probability.tolist()
        [[0.5, 0.5, 0.5], [0.5, 0.5, 0.5]]
    """
    check_buffer(buffer)
    options.scalar("beta", beta)
    options.switch("uniform", uniform)
    return _draw(buffer, options.prng_key(key), options.batch_shape(batch_size))


@functools.partial(jax.jit, static_argnames="shape")
def _draw(buffer: Buffer, key: jax.Array, shape: tuple[int, ...]) -> Draw:
    return draw_uniform(buffer._streams, key, shape)
