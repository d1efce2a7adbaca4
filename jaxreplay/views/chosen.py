"""What every view passes on from the index it was given."""

import jax
import jax.numpy as jnp

from jaxreplay.records import Draw, Index, PyTree
from jaxreplay.storage.state import Buffer
from jaxreplay.xla import after, materialize_on_accelerator


def weights(chosen: Draw | Index, live: jax.Array) -> dict[str, jax.Array | None]:
    """A draw's `weight` and `probability`, as 0 where it has died since."""
    if not isinstance(chosen, Draw):
        return {"weight": None, "probability": None}
    return {
        "weight": jnp.where(live, chosen.weight, 0),
        "probability": jnp.where(live, chosen.probability, 0),
    }


def read_extras(buffer: Buffer, env: jax.Array, slot: jax.Array) -> PyTree:
    """Reads them once, so that `after_extras` can wait for that."""
    return materialize_on_accelerator(buffer._extras.read(env, slot))


def after_extras(index: Index, extras: PyTree) -> Index:
    """Orders an `update_extras` through this index after the read, so that it copies nothing."""
    return index.replace(_slot=after(index._slot, extras))
