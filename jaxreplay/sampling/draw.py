"""Choosing transitions at random."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxreplay.checks import options
from jaxreplay.records import Draw
from jaxreplay.sampling.proportional import draw_proportional
from jaxreplay.sampling.uniform import draw_uniform
from jaxreplay.storage.state import Buffer, check_buffer


def draw(
    buffer: Buffer,
    key: jax.Array,
    batch_size: int | Sequence[int],
    *,
    beta: Any = 1.0,
    uniform: bool = False,
    normalize: bool = True,
) -> Draw:
    """Chooses transitions, with replacement, for a view such as `transitions` to read.

    Every transition held is equally likely, the newest included, however they are spread over
    the environments. With priorities, chances are proportional to mass and the batch is
    stratified. With nothing to draw, every row is invalid.

    Args:
        buffer: From `init`.
        key: One PRNG key, typed or legacy.
        batch_size: An int or a shape: `(members, 256)` gives each member its own batch. Static.
        beta: `weight` is `(size * probability) ** -beta`, so 1 in a uniform draw. May be traced.
        uniform: Draw uniformly, even from a buffer with priorities.
        normalize: Divide the weights by their maximum in the batch.

    Returns:
        A `Draw` whose fields have the shape `batch_size`.

    Example:
        >>> step = jrp.Transition(0.0, 0, 1.0, False, False, 1.0)
        >>> buffer = jrp.add(jrp.add(jrp.init(step, 8), step), step)
        >>> jrp.draw(buffer, jax.random.key(0), (2, 3)).probability.tolist()
        [[0.5, 0.5, 0.5], [0.5, 0.5, 0.5]]
    """
    check_buffer(buffer)
    return _draw(buffer, check_request(key, batch_size, beta, uniform, normalize))


class Request(struct.PyTreeNode):
    """A draw's checked arguments."""

    key: jax.Array
    beta: jax.Array
    shape: tuple[int, ...] = struct.field(pytree_node=False)
    uniform: bool = struct.field(pytree_node=False)
    normalize: bool = struct.field(pytree_node=False)

    def draw_from(self, buffer: Buffer) -> Draw:
        if self.uniform or buffer._priorities is None:
            return draw_uniform(buffer._streams, self.key, self.shape)
        tree, beta = buffer._priorities.tree, self.beta.astype(jnp.float32)
        return draw_proportional(buffer._streams, tree, self.key, self.shape, beta, self.normalize)


def check_request(key: Any, batch_size: Any, beta: Any, uniform: Any, normalize: Any) -> Request:
    return Request(
        options.prng_key(key),
        options.scalar("beta", beta),
        options.batch_shape(batch_size),
        options.switch("uniform", uniform),
        options.switch("normalize", normalize),
    )


@jax.jit
def _draw(buffer: Buffer, request: Request) -> Draw:
    return request.draw_from(buffer)
