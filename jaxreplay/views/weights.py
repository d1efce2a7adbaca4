"""What every view passes on from a draw."""

import jax
import jax.numpy as jnp

from jaxreplay.aliases import ArrayOrNone
from jaxreplay.records import Draw


def weights(drawn: Draw, valid: jax.Array) -> dict[str, ArrayOrNone]:
    """Its `weight` and `probability`: 0 where the index has died since, and None if it has none."""
    given = {"weight": drawn.weight, "probability": drawn.probability}
    return jax.tree.map(lambda values: jnp.where(valid, values, 0), given)
