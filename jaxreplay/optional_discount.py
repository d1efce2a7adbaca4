"""Records whose `discount` is no part of their pytree while it is None.

Flax and Orbax save a field that is None, and refuse a checkpoint that lacks it. Release 0.1 had no
`discount`, so as a plain field it would lock users out of any state with a `Transition` in it.
"""

import dataclasses
from typing import Any

import flax.serialization
import jax
from flax import struct

# Set where a tree function has put None in a discount's place, as for `vmap`'s `in_axes`. Such a
# record must keep the structure that it came from.
_PLACEHOLDER = "_discount_is_a_placeholder"


class WithOptionalDiscount(struct.PyTreeNode):
    """A subclass, a user's too, is otherwise what `struct.PyTreeNode` would make of it."""

    def __init_subclass__(cls, **options: Any) -> None:
        dataclasses.dataclass(cls, **{"frozen": True, **options})
        cls._flax_dataclass = True  # type: ignore[attr-defined]  # or Flax might register it again
        _register(cls)


def _register(cls: Any) -> None:
    fields = dataclasses.fields(cls)
    static = tuple(x.name for x in fields if not x.metadata.get("pytree_node", True))
    every = tuple(x.name for x in fields if x.name not in static)
    names = {True: every, False: tuple(name for name in every if name != "discount")}

    def flatten(record: Any) -> tuple[list[Any], tuple[Any, ...]]:
        values = vars(record)
        present = record.discount is not None or _PLACEHOLDER in values
        return [values[x] for x in names[present]], (present, *[values[x] for x in static])

    def unflatten(structure: tuple[Any, ...], children: Any) -> Any:
        present, *settings = structure
        record = cls(**dict(zip(names[present] + static, [*children, *settings], strict=True)))
        if present and record.discount is None:
            vars(record)[_PLACEHOLDER] = True
        return record

    def by_name(record: Any) -> dict[str, Any]:
        children, structure = flatten(record)
        return dict(zip(names[structure[0]], children, strict=True))

    def flatten_with_keys(record: Any) -> tuple[list[Any], tuple[Any, ...]]:
        keyed = [(jax.tree_util.GetAttrKey(name), x) for name, x in by_name(record).items()]
        return keyed, flatten(record)[1]

    def restore(like: Any, state: dict[str, Any]) -> Any:
        if state.keys() != (expected := by_name(like)).keys():
            raise ValueError(f"The saved {cls.__name__} has {[*state]}, expected {[*expected]}.")
        return like.replace(**flax.serialization.from_state_dict(expected, state))

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    flax.serialization.register_serialization_state(
        cls, lambda record: flax.serialization.to_state_dict(by_name(record)), restore
    )
