"""The step from a public function, which has checked its input, to its compiled work."""

from collections.abc import Callable
from typing import Any, TypeVar

from jaxreplay.aliases import PyTree
from jaxreplay.checks.scalars import switch
from jaxreplay.runtime.placement import Cut, ShardedFunction, jit_both_ways, move_beside
from jaxreplay.storage.store import Store

Result = TypeVar("Result")


def compiled(
    *, returns: PyTree, static: tuple[str, ...] = (), **cuts: Cut
) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Jits `function(store, *args)`, and adds the keyword `donate`, which gives up the store.

    On a sharded store the function runs once for each shard, and sees that shard alone. Only then
    do `returns` and `cuts` matter.

    Args:
        returns: How the shards divide the result: a `Cut`, or a pytree of them.
        static: The arguments that fix shapes.
        **cuts: How they divide the arguments named. The others go to every shard whole.
            `Cut.BATCH` refers to the index among them, or else to an argument named `shape`.
    """

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        jitted = jit_both_ways(function, static)
        sharded = ShardedFunction(function, static, cuts, returns)

        def call(store: Store, *args: Any, donate: bool = False) -> Result:
            donate, shards = switch("donate", donate), store._shards
            if shards is None or shards.are_entered:
                return jitted[donate](store, *move_beside(store._streams.size, args))
            return sharded(shards, store, args, donate)

        return call

    return decorate
