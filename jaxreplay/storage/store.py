"""Defines `Buffer`, `Ring` and `Pool`, and the `compiled` decorator for functions that take one.

Every array in a buffer or ring is ordered by environment along axis 0. When the arrays are sharded
along that axis, each device's share is therefore a complete buffer or ring with fewer environments.
In the same way, vmapped buffers can be concatenated along that axis into one buffer.

Checkpoints that users save with Flax or Orbax contain the name of every field that holds arrays,
here and in the classes of those fields. Renaming such a field would break those checkpoints.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from typing_extensions import Self

from jaxreplay.aliases import REPLAY_ADVICE, AxisName, Device, PyTree, ReplayLike, Shape
from jaxreplay.checks.arrays import size_of
from jaxreplay.checks.scalars import INT32_MAX, switch
from jaxreplay.options import FrameStack, Prioritized, Starts
from jaxreplay.records import Transition
from jaxreplay.storage import fingerprint
from jaxreplay.storage.columns import Columns
from jaxreplay.storage.counters import Counts
from jaxreplay.storage.eviction import EvictionRule, Occupancy, ScoreTree
from jaxreplay.storage.headers import FloatHeaders, Headers
from jaxreplay.storage.observations import (
    MAX_SLOTS_PER_STEP,
    Observations,
    min_episode_length_for,
    readable_slots_for,
    slots_for,
)
from jaxreplay.storage.packing import Layout, tree_size_for
from jaxreplay.storage.printing import summarize
from jaxreplay.storage.priority_updates import Priorities
from jaxreplay.storage.slots import Streams
from jaxreplay.storage.starts import StartQueue
from jaxreplay.xla.barriers import after
from jaxreplay.xla.jitting import jit_both_ways
from jaxreplay.xla.sharding import (
    MappedAxis,
    Partition,
    ShardedFunction,
    Shards,
    make_on,
    move_beside,
    platform_of,
    shards_for,
    was_donated,
)

Result = TypeVar("Result")


class Store(struct.PyTreeNode):
    """The base class of `Buffer`, `Ring` and `Pool`, with the fields that they all have.

    A name with an underscore is private to the package. Inside `shard_map`, the shapes and sizes
    are those of one shard.
    """

    _streams: Streams
    _counts: Counts
    _priorities: Priorities | None
    _starts: StartQueue | None
    # This dict has one key, a string that identifies how the arrays are laid out. Flax and Orbax
    # compare dict keys, so they raise an error if a checkpoint was saved with a different layout.
    _layout: dict[str, jax.Array]
    _has_env_axis: bool = struct.field(pytree_node=False)
    _shards: Shards | None = struct.field(pytree_node=False)

    _maker: ClassVar[str]  # the function that creates this kind of store
    _unit: ClassVar[str] = "item"
    _has_episodes: ClassVar[bool] = False

    @property
    def capacity(self) -> int:
        """The maximum number of transitions or items, summed over all environments.

        This is the capacity that you asked for, rounded up to a multiple of `num_envs`.
        """
        return self._streams.capacity_per_env * self._streams.num_envs

    @property
    def num_envs(self) -> int | None:
        """The `num_envs` that was passed to `init` or `init_ring`, which may be None."""
        return self._streams.num_envs if self._has_env_axis else None

    @property
    def _spec(self) -> PyTree:
        """The shapes and dtypes of one stored `Transition` or item."""
        raise NotImplementedError

    @property
    def _options(self) -> Any:
        """The arguments after `example` that create a store with the same shapes."""
        return {"capacity": self.capacity, "priority": Prioritized() if self._prioritized else None}

    @property
    def _large_arrays(self) -> dict[str, PyTree]:
        """The arrays whose size grows with the capacity, under their names in messages."""
        return {
            "priority tree": self._priorities and self._priorities.tree.levels,
            "priorities of starts": self._priorities and jax.tree.leaves(self._priorities.gate),
            "starts": self._starts and jax.tree.leaves(self._starts.slots),
        }

    @property
    def _nbytes(self) -> int:
        return size_of(self)

    @property
    def _capacity_per_env(self) -> int:
        return self._streams.capacity_per_env

    @property
    def _prioritized(self) -> bool:
        return self._priorities is not None

    @property
    def _starts_option(self) -> Starts | None:
        return self._starts.rule if self._starts else None

    @property
    def _vmapped_shape(self) -> Shape:
        """The leading axes that `vmap` has added to every array."""
        return self._streams.size.shape[:-1]

    def _shard_axis(self, axis_name: AxisName | None = None) -> MappedAxis:
        """Returns the axis for sums and maximums across the devices that share this store.

        That is the user's `axis_name`, unless `init` sharded the store.
        """
        if self._shards is None:
            return MappedAxis(axis_name)
        if axis_name not in (None, own := self._shards.axis_name):
            raise ValueError(
                f"axis_name is {axis_name!r}, but this buffer or ring is sharded over the axis "
                f"{own!r}. Leave axis_name out, or pass {own!r}."
            )
        return MappedAxis(own if self._shards.are_entered else None)

    def _cleared(self) -> Self:
        """Returns the store marked as empty. The old data stays in its arrays."""
        return self.replace(
            _streams=self._streams.cleared(),
            _starts=self._starts and self._starts.cleared(),
            _priorities=self._priorities and self._priorities.cleared(),
        )

    def _after_locating(self, valid: jax.Array) -> Self:
        """Returns the store unchanged, but makes its next write wait until `valid` is computed."""
        return self

    def _check_restored_shapes(self) -> None:
        """Raises ValueError if a restore that ignores shapes has put in another store's arrays."""

    def __init_subclass__(cls) -> None:
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]  # or Flax would generate one
        super().__init_subclass__()

    def __repr__(self) -> str:
        return summarize(self)

    def __getstate__(self) -> dict[str, Any]:
        """Returns the state to pickle, without the sharding, because devices cannot be pickled.

        A sharded buffer or ring is unpickled onto a single device, as a sharded JAX array is.
        """
        return vars(self if self._shards is None else _as_one_shard(self))

    # Without `__copy__` and `__deepcopy__`, the `copy` module would use `__getstate__` and lose the
    # sharding.
    def __copy__(self) -> Self:
        return self.replace()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return jax.tree.map(lambda leaf: copy.deepcopy(leaf, memo), self)


def _as_one_shard(store: Store) -> Store:
    """Returns the same store without its record of how it is divided among devices."""

    def is_whole(part: Any) -> bool:
        return isinstance(part, Streams | Columns)

    def join(part: Any) -> Any:
        if isinstance(part, Streams):
            return part.replace(names=None)
        lengths = [leaf.shape[0] for leaf in jax.tree.leaves(part)]
        if isinstance(part, Columns):
            lengths.append(store._streams.num_envs * (part.slots + 1))
        if max(lengths) > INT32_MAX:
            raise ValueError(
                "This sharded buffer is too large to pickle. It would be unpickled onto a single "
                "device, which can address at most 2**31 - 1 slots. Use jaxreplay.save instead."
            )
        return part

    return jax.tree.map(join, store, is_leaf=is_whole).replace(_shards=None)


class Buffer(Store):
    """A replay buffer, which stores each environment's transitions in order.

    Create a buffer with `init`. A buffer is an immutable pytree, so functions such as `add` return
    a new buffer, and you can pass a buffer through `jit`, `scan` and `vmap`. Print a buffer to see
    its size, fields and options. Only the two attributes below are public.

    Attributes:
        capacity: The maximum number of transitions, summed over all environments.
        num_envs: The number of environments, or None if transitions have no environment axis.

    Example:
        >>> example = jrp.Transition(0, 0, 0.0, False, False, 0)
        >>> buffer = jrp.init(example, capacity=10, num_envs=4)
        >>> buffer.capacity, buffer.num_envs  # 10 is rounded up to a multiple of 4
        (12, 4)
    """

    # Each transition's reward, flags and other small fields. Do not rename `_rows`, because users'
    # checkpoints contain the name.
    _rows: Headers | FloatHeaders
    _observations: Observations
    _action: Columns
    _extras: Columns
    # [num_envs]: the length so far of each environment's episode, or 0 if the episode has ended
    _episode_steps: jax.Array

    _maker, _unit, _has_episodes = "init", "transition", True

    @property
    def _spec(self) -> Transition:
        obs, flag = self._observations.spec, jax.ShapeDtypeStruct((), bool)
        reward, discount = self._rows.reward_spec, self._rows.discount_spec
        return Transition(
            obs, self._action.spec, reward, flag, flag, obs, self._extras.spec, discount
        )

    @property
    def _options(self) -> Any:
        return super()._options | {
            "num_envs": self.num_envs,
            "min_episode_length": self._min_episode_length,
            "frame_stack": self._frame_stack,
            "starts": self._starts_option,
            **({"differentiable": True} if self._differentiable else {}),
        }

    @property
    def _large_arrays(self) -> dict[str, PyTree]:
        return {
            "obs": self._observations.arrays,
            "action": self._action.items,
            "extras": self._extras.items,
            "reward and flags": self._rows.arrays,
            **super()._large_arrays,
        }

    @property
    def _nbytes(self) -> int:
        # A `Replay`'s buffer only refers to its observations.
        return size_of((self, self._observations.arrays)) - size_of(self._observations.frames)

    @property
    def _frame_stack(self) -> FrameStack | None:
        return self._observations.frame_stack

    @property
    def _differentiable(self) -> bool:
        return isinstance(self._rows, FloatHeaders)

    @property
    def _min_episode_length(self) -> int:
        """The smallest value that gives these shapes. The one passed to `init` is not stored."""
        return min_episode_length_for(self._capacity_per_env, self._observations.readable)

    @property
    def _can_evict(self) -> bool:
        """Whether short episodes can use up the observations' space before the buffer is full."""
        return self._observations.readable < MAX_SLOTS_PER_STEP * self._capacity_per_env

    def _cleared(self) -> Self:
        steps = jnp.zeros_like(self._episode_steps)
        counts = self._counts.after_clear() if self._can_evict else self._counts
        return super()._cleared().replace(_episode_steps=steps, _counts=counts)

    def _check_restored_shapes(self) -> None:
        frames = self._observations.frames
        for packing, array in zip(frames.packings, jax.tree.leaves(frames.items), strict=True):
            if array.shape != (expected := packing.shape(self._streams.num_envs)):
                raise ValueError(
                    f"This buffer's observations have the shape {array.shape} instead of "
                    f"{expected}, so they come from a buffer with another capacity or "
                    f"min_episode_length. Restore the checkpoint without a target, and pass the "
                    f"buffer's part to jaxreplay.upgrade."
                )


class Ring(Store):
    """A circular buffer of arbitrary pytrees, for data that has no episodes.

    Create a ring with `init_ring`. Like a `Buffer`, a ring is an immutable pytree, and works with
    `add`, `extend` and `sample`. Only the two attributes below are public.

    Attributes:
        capacity: The maximum number of items, summed over all environments.
        num_envs: The number of environments, or None if items have no environment axis.

    Example:
        >>> ring = jrp.extend(jrp.init_ring(0, capacity=3), jnp.arange(5))
        >>> jrp.peek(ring).data.tolist()  # the two oldest items were overwritten
        [2, 3, 4]
    """

    _items: Columns

    _maker = "init_ring"

    @property
    def _spec(self) -> PyTree:
        return self._items.spec

    @property
    def _options(self) -> Any:
        starts = {"starts": self._starts_option} if self._starts else {}
        return super()._options | {"num_envs": self.num_envs, **starts}

    @property
    def _large_arrays(self) -> dict[str, PyTree]:
        return {"items": self._items.items, **super()._large_arrays}


class Pool(Store):
    """A container of arbitrary pytrees, which keeps a uniform sample of them or the best of them.

    Create a pool with `init_pool`, whose `evict` argument decides which items a full pool keeps.
    Write to it with `insert`. Like a `Buffer`, a pool is an immutable pytree, and works with
    `sample`. Its items have no order in time. Only the attribute below is public.

    Attributes:
        capacity: The maximum number of items.

    Example:
        >>> pool = jrp.init_pool(0, capacity=2, evict=jrp.LowestScore())
        >>> jrp.peek(jrp.insert(pool, jnp.array([7, 8, 9]), score=[3, 1, 2])).data.tolist()
        [7, 9]
    """

    _streams: Occupancy
    _items: Columns
    _scores: ScoreTree | None
    _rule: EvictionRule = struct.field(pytree_node=False)

    _maker = "init_pool"

    @property
    def _spec(self) -> PyTree:
        return self._items.spec

    @property
    def _options(self) -> Any:
        return super()._options | {"evict": self._rule}

    @property
    def _large_arrays(self) -> dict[str, PyTree]:
        return {
            "items": self._items.items,
            **super()._large_arrays,
            "scores": self._scores and self._scores.levels,
            "generations": self._streams.writes.items,
        }

    def _cleared(self) -> Self:
        scores = self._scores and self._scores.cleared()
        return super()._cleared().replace(_scores=scores)

    def _after_locating(self, valid: jax.Array) -> Self:
        # A pool reads a large array to find the stale indices, and `insert` writes to that array.
        # Without the wait, XLA would copy the array to keep its old values for the read.
        return self.replace(_streams=self._streams.replace(size=after(self._streams.size, valid)))


BufferOrRing = TypeVar("BufferOrRing", Buffer, Ring)
AnyStore = TypeVar("AnyStore", Buffer, Ring, Pool)
RingOrPool = TypeVar("RingOrPool", Ring, Pool)


def check_store(value: Any, kind: Any = Store) -> None:
    """Raises unless `value` is a `kind`, and is neither donated nor a vmapped stack."""
    if not isinstance(value, kind):
        allowed = [each for each in (Buffer, Ring, Pool) if issubclass(each, kind)]
        name = allowed[0].__name__.lower()
        expected = " or ".join(f"a {x.__name__} from jaxreplay.{x._maker}" for x in allowed)
        hint = "" if isinstance(value, Store) else f" The {name} is the first argument."
        if isinstance(value, Pool):
            hint = (
                " This function needs an order in time, which a pool's items do not have. Write to "
                "a pool with insert, and read from it with sample, items or peek."
            )
        if isinstance(value, ReplayLike):
            hint = REPLAY_ADVICE
        raise TypeError(f"{name} must be {expected}, got {type(value).__name__}.{hint}")
    check_not_donated(value)
    if vmapped := value._vmapped_shape:
        raise ValueError(
            f"buffer is a stack of buffers, of shape {vmapped}. Call this function under jax.vmap."
        )


def check_not_donated(store: Store) -> None:
    if was_donated(store._streams.size):
        name, write = type(store).__name__.lower(), "insert" if isinstance(store, Pool) else "add"
        raise RuntimeError(
            f"This {name} was donated to an earlier call, by donate=True or by jax.jit, so its "
            f"arrays have been deleted. Assign that call's result and use the result from then on: "
            f"{name} = jaxreplay.{write}({name}, ..., donate=True)."
        )


def check_prioritized(store: Store, verb: str) -> None:
    if store._priorities is None:
        name, maker = type(store).__name__.lower(), store._maker
        raise ValueError(
            f"This {name} has no priorities to {verb}. Make it with "
            f"{maker}(..., priority=Prioritized())."
        )


def compiled(
    *, returns: PyTree, static: tuple[str, ...] = (), **partitions: Partition
) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Returns a decorator that jits `function(store, *args)`, and gives it the keyword `donate`.

    `static` names the arguments that fix shapes. If the store is sharded, the function runs once on
    each device and sees only that device's shard. `partitions` then says which axis of each
    argument is divided among the shards, and `returns` says so for the result. Every shard gets all
    of the other arguments. `Partition.BATCH` takes the batch's shape from the index among the
    arguments, or else from an argument named `shape`.
    """

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        @functools.wraps(function)
        def traced(store: Store, *args: Any, **kwargs: Any) -> Result:
            store._check_restored_shapes()
            return function(store, *args, **kwargs)

        jitted = jit_both_ways(traced, static)
        sharded = ShardedFunction(traced, static, partitions, returns)

        def call(store: Store, *args: Any, donate: bool = False) -> Result:
            donate, shards = switch("donate", donate), store._shards
            if shards is None or shards.are_entered:
                return jitted[donate](store, *move_beside(store._streams.size, args))
            return sharded(shards, store, args, donate)

        return call

    return decorate


def empty(
    kind: type[AnyStore],
    spec: PyTree,
    num_envs: int | None,
    capacity_per_env: int,
    priority: Prioritized | None,
    device: Device | None,
    min_episode_length: int = 1,
    frame_stack: FrameStack | None = None,
    starts: Starts | None = None,
    differentiable: bool = False,
    rule: EvictionRule | None = None,
) -> AnyStore:
    """Returns an empty store of the class `kind`, from arguments that are already checked."""
    all_envs, readable = num_envs or 1, readable_slots_for(capacity_per_env, min_episode_length)
    has_episodes = issubclass(kind, Buffer)
    shards = shards_for(device, num_envs, capacity_per_env * all_envs)
    envs = all_envs // (shards.count if shards else 1)  # the number of environments on one device
    layout = Layout.for_platform(platform_of(device), capacity_per_env)

    def check_addressable(per_env: int, what: str, advice: str = "") -> None:
        """Raises if one device would need more entries than an int32 can index."""
        if per_env * envs > INT32_MAX:
            raise ValueError(
                f"capacity {capacity_per_env * all_envs:,} needs {what.format(per_env * envs)}, "
                f"but an int32 index can address at most 2**31 - 1 on one device. "
                f"Lower capacity{advice}."
            )

    if has_episodes:
        slots = slots_for(readable, frame_stack) + 1
        check_addressable(slots, "{:,} observation slots", ", or raise min_episode_length")
    check_addressable(capacity_per_env + 1, "{:,} slots")
    scored = rule is not None and rule.needs_scores
    if has_tree := priority is not None or scored:
        tree = f"a {'score' if priority is None else 'priority'} tree of {{:,}} leaves"
        check_addressable(tree_size_for(capacity_per_env, layout.fan_out)[0], tree)
    options: tuple[Any, ...] = (readable, frame_stack, starts) if has_episodes else ()
    if starts and not has_episodes:
        options = (starts,)
    if has_episodes and spec.discount is not None:
        # The checksum below covers shapes and dtypes, but not field names. So it cannot tell a
        # discount from an extra of the same shape. This marker keeps such buffers from accepting
        # each other's checkpoints.
        options += ("discount",)
    if differentiable:
        options += ("differentiable",)
    if rule is not None:
        options += (type(rule).__name__, priority is not None)
    layout_key = fingerprint.make(layout, spec, all_envs, capacity_per_env, has_tree, options)

    def one_shard(priority: Prioritized | None) -> AnyStore:
        first_env = jax.lax.axis_index(shards.axis_name) * envs if shards else None
        streams = functools.partial(Streams.empty, envs, capacity_per_env, first_env)
        columns = functools.partial(
            Columns.empty, num_envs=envs, slots=capacity_per_env, layout=layout
        )
        parts: dict[str, Any] = {
            "_streams": streams(),
            "_counts": Counts.zeros(envs),
            "_priorities": priority
            and Priorities.empty(priority, envs, capacity_per_env, layout, starts),
            "_starts": starts and StartQueue.empty(starts, streams(), layout),
            "_layout": {layout_key: jnp.zeros(envs, bool)},
        }
        if has_episodes:
            headers = FloatHeaders if differentiable else Headers
            parts |= {
                "_rows": headers.empty(spec, envs, capacity_per_env, layout),
                "_observations": Observations.empty(spec.obs, envs, readable, frame_stack, layout),
                "_action": columns(spec.action),
                "_extras": columns(spec.extras),
                "_episode_steps": jnp.zeros(envs, jnp.int32),
            }
        else:
            parts["_items"] = columns(spec)
        if rule is not None:
            parts |= {
                "_streams": Occupancy.unoccupied(capacity_per_env, layout),
                "_scores": ScoreTree.empty(1, capacity_per_env, layout) if scored else None,
                "_rule": rule,
            }
        return kind(**parts, _has_env_axis=num_envs is not None, _shards=shards)

    return make_on(device, one_shard, priority)
