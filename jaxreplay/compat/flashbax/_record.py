"""The base class of the flashbax drop-in's states, samples and buffers.

flashbax defines these with `chex.dataclass`. `Record` gives them the same behaviour without chex.
"""

from __future__ import annotations

import dataclasses
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, ClassVar, TypeVar

import jax
from flax import serialization, struct
from typing_extensions import Self


class Record:
    """A frozen dataclass whose fields can also be read as in a dict, such as `record["name"]`.

    flashbax's classes allow this because they are `chex.dataclass`es, and programs rely on it.
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def __new__(cls, *args: Any, **fields: Any) -> Self:
        # Make a user's subclass a dataclass, if the user did not. This waits until an instance is
        # created. `__init_subclass__` would be too early: it runs before a decorator such as
        # `chex.dataclass`, and would break that decorator.
        if "__dataclass_fields__" not in vars(cls):
            struct.dataclass(cls)
        return super().__new__(cls)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @classmethod
    def from_tuple(cls, values: Iterable[Any]) -> Self:
        return cls(**dict(zip(cls.__dataclass_fields__, values, strict=True)))

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self[name] for name in self.__dataclass_fields__)

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))

    def get(self, name: str, default: Any = None) -> Any:
        return vars(self).get(name, default)

    def keys(self) -> KeysView[str]:
        return vars(self).keys()

    def values(self) -> ValuesView[Any]:
        return vars(self).values()

    def items(self) -> ItemsView[str, Any]:
        return vars(self).items()


# This makes `isinstance(record, Mapping)` true without inheriting from `Mapping`. If a user
# decorates a subclass with `chex.dataclass`, chex adds `Mapping` as a base class, and that can fail
# if `Record` already inherits from it.
Mapping.register(Record)

AnyRecord = TypeVar("AnyRecord", bound=Record)


def register(kind: type[AnyRecord], more: tuple[str, ...] = ()) -> type[AnyRecord]:
    """Registers a dataclass as a JAX pytree, and with `flax.serialization`.

    The pytree's children are the dataclass's fields, followed by the attributes named in `more`.
    """
    # Sort the fields as `chex.dataclass` does, so that the leaves have the same order as in
    # flashbax.
    names = (*sorted(kind.__dataclass_fields__), *more)
    keys = [jax.tree_util.GetAttrKey(name) for name in names]

    def as_dict(record: Any) -> dict[str, Any]:
        return {name: getattr(record, name) for name in names}

    def from_dict(values: dict[str, Any]) -> Any:
        record = object.__new__(kind)
        for name in (*kind.__dataclass_fields__, *more):
            object.__setattr__(record, name, values[name])
        return record

    jax.tree_util.register_pytree_with_keys(
        kind,
        lambda record: ([*zip(keys, as_dict(record).values(), strict=True)], None),
        lambda _, children: from_dict(dict(zip(names, children, strict=True))),
        lambda record: ([*as_dict(record).values()], None),
    )
    serialization.register_serialization_state(
        kind,
        lambda record: serialization.to_state_dict(as_dict(record)),
        lambda like, saved: from_dict(serialization.from_state_dict(as_dict(like), saved)),
    )
    return kind
