"""What a buffer needs if it stores *handles*, which are numbers that stand for its observations."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxreplay.aliases import PyTree
from jaxreplay.runtime.placement import placed_like
from jaxreplay.storage.parts.observations import Observations
from jaxreplay.storage.store import Buffer


class Source(Protocol):
    """Where the observations are. `allocated` has the shapes of the arrays that contain them."""

    spec: PyTree
    allocated: PyTree

    def read(self, handles: PyTree, stacked: bool) -> PyTree: ...


class _FromSource(Observations):
    source: Source = struct.field(pytree_node=False)

    @property
    def spec(self) -> PyTree:
        return self.source.spec

    @property
    def arrays(self) -> PyTree:
        return self.source.allocated

    def find_beginnings(self, *args: Any, **kwargs: Any) -> jax.Array:
        raise TypeError("Steps cannot be added inside Replay.read. Call replay.add instead.")

    def read(self, *args: Any, **kwargs: Any) -> PyTree:
        return self.source.read(super().read(*args, **kwargs), stacked=True)

    def read_frames(self, env: jax.Array, slot: jax.Array) -> PyTree:
        return self.source.read(super().read_frames(env, slot), stacked=False)


def with_source(buffer: Buffer, source: Source) -> Buffer:
    """Returns a buffer of handles whose views give observations. It must not be written to."""
    return buffer.replace(_observations=_FromSource(**vars(buffer._observations), source=source))


def renumbered(buffer: Buffer, handles: np.ndarray) -> tuple[Buffer, np.ndarray]:
    """Gives a CPU's buffer new handles, of shape `[num_envs, slots]`, and returns its old ones."""
    observations = buffer._observations
    old = np.asarray(jax.tree.leaves(observations.frames.items)[0]).reshape(len(handles), -1)
    newest = handles[np.arange(len(handles)), np.asarray(observations.newest_slot)]
    new = jax.tree.map(
        lambda _: np.pad(handles, ((0, 0), (0, 1))).ravel(), observations.frames.items
    )
    items, newest = placed_like(
        (observations.frames.items, observations.newest),
        (new, jax.tree.map(lambda _: newest, observations.newest)),
    )
    frames = observations.frames.replace(items=jax.tree.map(jnp.copy, items))
    observations = observations.replace(frames=frames, newest=jax.tree.map(jnp.copy, newest))
    return buffer.replace(_observations=observations), old[:, :-1]
