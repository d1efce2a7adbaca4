"""Converts flashbax states to nested dicts, and restores them from Orbax or Flax checkpoints."""

from collections.abc import Mapping
from typing import Any

import jax
from flax import serialization

from jaxreplay.checks.paths import names_of
from jaxreplay.checks.raw_state import look_up, look_up_array
from jaxreplay.compat.flashbax.core import rings, states
from jaxreplay.compat.flashbax.core.counts import COUNTS, first_counts
from jaxreplay.compat.flashbax.core.extent import Fields
from jaxreplay.storage import from_raw_state


def to_dict(state: Any) -> Fields:
    """Returns a state's fields as a nested dict, including any that a user's subclass has added."""
    children = jax.tree_util.tree_leaves_with_path(state, is_leaf=lambda node: node is not state)
    fields = {names_of(path)[0]: child for path, child in children}
    if "sum_tree_state" in fields:
        fields["sum_tree_state"] = to_dict(fields["sum_tree_state"])
    return fields


def from_dict(like: Any, fields: Fields) -> Any:
    """Builds a state of the same class as `like` from a nested dict that `to_dict` returned."""
    fields = {name: x for name, x in fields.items() if name != COUNTS or hasattr(like, COUNTS)}
    if hasattr(like, COUNTS) and COUNTS not in fields:
        fields[COUNTS] = first_counts(fields)
    if "sum_tree_state" in fields:
        fields["sum_tree_state"] = like.sum_tree_state.replace(**fields["sum_tree_state"])
    return like.replace(**fields)


def restore(saved: Mapping[str, Any], like: Any) -> Any:
    """Returns a state of the same class as `like`, with the arrays in the nested dict `saved`.

    `saved` comes from an Orbax or Flax checkpoint. Its arrays must have the same shapes as
    `like`'s.
    """
    like = jax.eval_shape(lambda state: state, like)
    if "ring" in saved:
        return from_dict(like, to_dict(_from_release_0_2(saved, like)))
    expected = {name: x for name, x in to_dict(like).items() if name != COUNTS or name in saved}
    fields = jax.tree_util.tree_map_with_path(
        lambda keys, leaf: look_up_array(saved, names_of(keys), leaf), expected
    )
    if len(jax.tree.leaves({**saved, COUNTS: None})) > len(
        jax.tree.leaves(fields | {COUNTS: None})
    ):
        raise ValueError("it has more arrays than like.")
    return from_dict(like, fields)


def _from_release_0_2(saved: Mapping[str, Any], like: Any) -> states.State:
    kind = states.kind_of(like)
    assert kind is not None
    ring = from_raw_state(saved["ring"], rings.to_ring(states.fields_of(like)))
    largest = look_up(saved, ("_largest",)) if hasattr(like, "sum_tree_state") else 1.0
    names = (*kind.__dataclass_fields__,)
    return kind(rings.from_ring(ring, names, look_up(saved, ("_dropped",)), largest))


def _to_flax(state: states.State) -> Any:
    return serialization.to_state_dict(to_dict(state))


def _from_flax(like: states.State, saved: dict[str, Any]) -> Any:
    if "ring" in saved:
        return restore(saved, like)
    expected = {name: x for name, x in to_dict(like).items() if name != COUNTS or name in saved}
    return from_dict(like, serialization.from_state_dict(expected, saved))


for _kind in states.KINDS:
    serialization.register_serialization_state(_kind, _to_flax, _from_flax, override=True)
