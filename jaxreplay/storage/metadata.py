"""Gives other layers the options and shapes that a buffer or ring was created with."""

from typing import Any

import jax

from jaxreplay.aliases import AxisName, PyTree, Shape
from jaxreplay.checks.arrays import size_of
from jaxreplay.options import FrameStack, Starts
from jaxreplay.records import Transition
from jaxreplay.storage.eviction import EvictionRule
from jaxreplay.storage.headers import FloatHeaders
from jaxreplay.storage.observations import min_episode_length_for
from jaxreplay.xla.sharding import MappedAxis, Shards


class Metadata:
    """Exposes the options and shapes of a buffer or ring, so other code needs no private fields.

    Inside `shard_map`, the shapes describe the part of the buffer that is on one device.
    """

    def __init__(self, store: Any) -> None:
        self._store = store
        self.has_episodes = hasattr(store, "_rows")  # true only for a `Buffer`
        self.rule: EvictionRule | None = getattr(store, "_rule", None)  # None unless it is a `Pool`
        self.scored = self.rule is not None and self.rule.needs_scores
        self.differentiable = self.has_episodes and isinstance(store._rows, FloatHeaders)
        self.prioritized = store._priorities is not None
        self.capacity_per_env: int = store._streams.capacity_per_env
        self.shards: Shards | None = store._shards
        self.starts: Starts | None = store._starts.rule if store._starts else None
        self.frame_stack: FrameStack | None = None
        if self.has_episodes:
            self.frame_stack = store._observations.frame_stack

    @property
    def spec(self) -> PyTree:
        """The shapes and dtypes of one stored `Transition`, or of one item of a ring or pool."""
        store = self._store
        if not self.has_episodes:
            return store._items.spec
        obs, action = store._observations.spec, store._action.spec
        flag, extras = jax.ShapeDtypeStruct((), bool), store._extras.spec
        reward, discount = store._rows.reward_spec, store._rows.discount_spec
        return Transition(obs, action, reward, flag, flag, obs, extras, discount)

    @property
    def nbytes(self) -> int:
        """The memory that the store takes, including any observations that it only refers to."""
        if not self.has_episodes:
            return size_of(self._store)
        own = self._store._observations
        return size_of((self._store, own.arrays)) - size_of(own.frames)

    @property
    def min_episode_length(self) -> int:
        """A `min_episode_length` with which `init` would allocate this buffer's observation space.

        The value that was passed to `init` is not stored. If several values fit, this is the
        smallest.
        """
        return min_episode_length_for(self.capacity_per_env, self._store._observations.readable)

    @property
    def observation_slots(self) -> int:
        """The number of observations that a buffer can store for each environment."""
        return self._store._observations.slots

    @property
    def vmapped_shape(self) -> Shape:
        """The leading axes that `vmap` added to the buffer's arrays, or `()` if there are none."""
        return self._store._streams.size.shape[:-1]

    def shard_axis(self, axis_name: AxisName | None = None) -> MappedAxis:
        """Returns the axis to use for sums and maximums across the devices that share a buffer.

        A buffer that `init` did not shard uses the user's `axis_name`. A sharded buffer uses its
        own axis inside `shard_map`, and no axis outside it. If `axis_name` names another axis than
        the sharded buffer's own, this raises `ValueError`.
        """
        if self.shards is None:
            return MappedAxis(axis_name)
        if axis_name not in (None, own := self.shards.axis_name):
            raise ValueError(
                f"axis_name is {axis_name!r}, but this buffer or ring is sharded over the axis "
                f"{own!r}. Leave axis_name out, or pass {own!r}."
            )
        return MappedAxis(own if self.shards.are_entered else None)
