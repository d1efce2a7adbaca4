"""Validates the records that users pass in: transitions, indices and flashbax states."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.aliases import PyTree
from jaxreplay.checks import arrays, scalars, trees
from jaxreplay.records import Draw, Index, MaskedTransition, Transition

_FLAGS = ("terminated", "truncated")
_BOOL = jnp.dtype(bool)


def is_flashbax_state(value: Any) -> bool:
    """Returns whether `value` is the state of a flashbax buffer or queue.

    The state may come from the flashbax library, or from jaxreplay's replacement for flashbax.
    """
    return dataclasses.is_dataclass(value) and {"experience", "is_full"} <= {
        field.name for field in dataclasses.fields(value)
    }


def as_draw(index: Any, name: str = "index") -> Draw:
    """Converts the user's `index` argument to a `Draw`, so that callers handle only one type.

    A `Draw` is an `Index` together with its sampling weights and probabilities. A plain `Index` has
    none of those, so it becomes a `Draw` in which every field but `index` is None.
    """
    if isinstance(index, Index):
        missing: Any = None
        return Draw(index, missing, missing, missing)
    if not isinstance(index, Draw):
        hint = " After sample_mixed, use batch.index[k] with buffer k." * isinstance(index, tuple)
        raise TypeError(
            f"{name} must be a Draw or an Index, such as batch.index, got "
            f"{type(index).__name__}.{hint}"
        )
    return index


def as_transition(name: str, steps: Any) -> Transition:
    """Returns `steps` as a `Transition` whose `terminated` and `truncated` are booleans."""
    if type(steps) is Transition and _is_boolean(steps.terminated) and _is_boolean(steps.truncated):
        return steps
    _check_type(name, steps)
    terminated = arrays.flags(f"{name}.terminated", steps.terminated)
    truncated = arrays.flags(f"{name}.truncated", steps.truncated)
    rest = steps.next_obs, steps.extras, steps.discount
    return Transition(steps.obs, steps.action, steps.reward, terminated, truncated, *rest)


def has_transitions(spec: PyTree) -> bool:
    return any(map(_is_transition, jax.tree.leaves(spec, is_leaf=_is_transition)))


def without_masks(tree: PyTree) -> tuple[PyTree, list[Any]]:
    """Replaces each `MaskedTransition` in `tree` with a plain one, and also returns their masks."""
    masks = []

    def plain(node: Any) -> Any:
        if type(node) is not MaskedTransition:
            return node
        masks.append(node.mask)
        return node.replace(mask=None)

    if isinstance(tree, Transition):
        return plain(tree), masks
    return jax.tree.map(plain, tree, is_leaf=_is_transition), masks


def check_mask(mask: Any, own_masks: list[Any], axes: arrays.Axes) -> Any:
    """Validates a write's `mask` and the masks from `without_masks`, and returns them combined."""
    if mask is not None:
        mask = arrays.flags("mask", mask)
        arrays.check_shape("mask", mask, axes)
    if not own_masks:
        return mask
    own = arrays.flags("transition.mask", own_masks[0])
    if len(own_masks) > 1 or own.shape != axes.shape:
        shapes = " and ".join(str(jnp.shape(each)) for each in own_masks)
        raise ValueError(
            f"An adapter's transition has a mask that marks the steps that only reset. Leaving "
            f"those steps out needs one mask of shape {axes.shape}, but the input has masks of "
            f"shape {shapes}. Give the mask the same leading axes as the other fields. If one item "
            f"contains several steps, store transition.replace(mask=None) and keep the mask "
            f"beside it."
        )
    return own if mask is None else own & mask


def describe_item(example: PyTree) -> PyTree:
    """Returns the shapes and dtypes in which a ring or pool stores items like `example`."""
    spec, _ = without_masks(arrays.describe("example", example))
    if not jax.tree.leaves(spec):
        raise ValueError(f"example must contain at least one array, got {example!r}.")
    return spec


def describe_example(example: Transition) -> Transition:
    """Returns the shapes and dtypes in which transitions like `example` are stored."""
    _check_type("example", example)
    # Convert `reward`, `terminated` and `truncated` to one array each before treating the example
    # as a pytree. Otherwise a reward given as the list `[0.0, 0.0]` would count as two separate
    # scalars.
    single = {name: _describe_real(name, getattr(example, name)) for name in ("reward", *_FLAGS)}
    for name in _FLAGS:
        if single[name].shape != ():
            raise ValueError(
                f"example.{name} has shape {single[name].shape}, expected (). The example is one "
                f"transition: drop the batch axis from every leaf, and pass num_envs."
            )
    if example.discount is not None:
        single["discount"] = _describe_real("discount", example.discount)
    fields = {name: getattr(example, name) for name in Transition.__dataclass_fields__}
    spec = arrays.describe("example", Transition(**fields | single))
    _check_next_obs_matches(spec.obs, spec.next_obs)
    is_float64 = spec.reward.dtype == jnp.float64
    reward = jax.ShapeDtypeStruct(spec.reward.shape, jnp.float64 if is_float64 else jnp.float32)
    if spec.discount is not None:
        if spec.discount.shape not in ((), reward.shape):
            raise ValueError(
                f"example.discount has shape {spec.discount.shape}, expected () or the reward's "
                f"{reward.shape}."
            )
        spec = spec.replace(discount=jax.ShapeDtypeStruct(spec.discount.shape, reward.dtype))
    return spec.replace(reward=reward, **dict.fromkeys(_FLAGS, jax.ShapeDtypeStruct((), bool)))


def _is_transition(node: Any) -> bool:
    return isinstance(node, Transition)


def _is_boolean(value: Any) -> bool:
    return type(value) is bool or getattr(value, "dtype", None) is _BOOL


def _check_type(name: str, value: Any) -> None:
    if not isinstance(value, Transition):
        raise TypeError(
            f"{name} must be a jaxreplay.Transition(obs, action, reward, terminated, truncated, "
            f"next_obs), got {type(value).__name__}."
        )
    if type(value) not in (Transition, MaskedTransition):
        for path, _ in jax.tree_util.tree_leaves_with_path(value):
            if (field := path[0].name) not in Transition.__dataclass_fields__:
                raise TypeError(
                    f"{name}.{field} is not a field of Transition, so a buffer would not store it. "
                    f"Put it in extras, or store the whole {type(value).__name__} in a ring."
                )


def _describe_real(field: str, value: Any) -> jax.ShapeDtypeStruct:
    name = f"example.{field}"
    if not isinstance(value, jax.ShapeDtypeStruct):
        value = arrays.as_array(name, value)
    if not scalars.is_real(value.dtype):
        raise TypeError(f"{name} must contain real numbers, got dtype {value.dtype}.")
    return jax.ShapeDtypeStruct(value.shape, value.dtype)


def _check_next_obs_matches(obs: Any, next_obs: Any) -> None:
    trees.check_structure("example.next_obs", next_obs, "example.obs", obs)
    for (path, a), b in zip(
        jax.tree_util.tree_leaves_with_path(obs), jax.tree.leaves(next_obs), strict=True
    ):
        if a != b:
            leaf = jax.tree_util.keystr(path)
            raise ValueError(
                f"example.next_obs{leaf} is {b.dtype} of shape {b.shape}, but example.obs{leaf} is "
                f"{a.dtype} of shape {a.shape}. Both are stored in the same array, so give them "
                f"the same shape and dtype."
            )
