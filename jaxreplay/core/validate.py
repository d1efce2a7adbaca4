"""Validates the transitions, masks, priorities and indices that users pass in."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxreplay.aliases import AnyArray, PyTree, Shape
from jaxreplay.checks import arrays, pytrees, scalars
from jaxreplay.checks.overflow import RepeatChecker
from jaxreplay.checks.pytrees import names_of
from jaxreplay.checks.scalars import is_traced
from jaxreplay.records import Draw, Index, MaskedTransition, Transition
from jaxreplay.storage.packing import stored_dtype
from jaxreplay.storage.store import Store, check_prioritized

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_MAX_CACHED_CHECKERS = 256
_checkers: dict[Any, StepChecker] = {}

_FLAGS = ("terminated", "truncated")
_BOOL = jnp.dtype(bool)


class CheckedSteps(NamedTuple):
    """The validated arguments of `add` or `extend`. `mask` and `priority` are None if not given."""

    steps: PyTree
    mask: Any
    priority: Any


class StepChecker:
    """Checks that steps have the structure, shapes and dtypes of `spec`. It is slow to build.

    The steps are a buffer's if `transitions` is true, and otherwise a ring's items.
    """

    def __init__(
        self,
        spec: PyTree,
        num_envs: int | None,
        transitions: bool,
        has_time_axis: bool,
        differentiable: bool = False,
    ) -> None:
        self._name = ("transition" if transitions else "item") + "s" * has_time_axis
        self._transitions, self._has_time_axis = transitions, has_time_axis
        self._has_discount = transitions and spec.discount is not None
        self._may_have_masks = has_transitions(spec)
        self.schema = pytrees.PytreeChecker(self._name, spec)
        in_header = (("reward",), ("discount",)) if transitions and not differentiable else ()
        self.guard_gradients = GradientGuard(self._name, spec, in_header)
        self.envs = arrays.Axes.of({"num_envs": num_envs})

    def leaves(self, steps: PyTree, mask: Any) -> tuple[list[AnyArray], Any, Shape]:
        """Returns the flat list of the arrays in `steps`, the mask, and their leading axes."""
        steps, own_masks = self.without_masks(steps)
        if self._transitions:
            steps = _as_transition(self._name, steps)
        axes = self.envs
        if self._has_time_axis:
            axes = arrays.Axes(("time", *axes.names), (self._count_steps(steps), *axes.shape))
        mask = check_mask(mask, own_masks, axes)
        return self.schema.leaves(steps, axes, mask), mask, axes.shape

    def without_masks(self, steps: PyTree) -> tuple[PyTree, list[Any]]:
        """Returns `steps` without the masks that an adapter put into them, and those masks."""
        return without_masks(steps) if self._may_have_masks else (steps, [])

    def repeat_checker(self, dtypes: list[Any]) -> RepeatChecker:
        """Returns a quick check for the flat list of a step's values, which have these dtypes."""
        return RepeatChecker(dtypes, finite=len(dtypes) - 1 if self._has_discount else None)

    def unchecked_values(self, step: PyTree) -> list[Any]:
        """Returns the flat list of the values in `step`, after checking only its structure."""
        if self._transitions and type(step) is not Transition:
            step = _as_transition(self._name, step)
        return self.schema.flatten(step)

    def check_discount(self, leaves: list[AnyArray], mask: Any) -> None:
        """Raises ValueError if a step's discount is NaN or infinite, unless `mask` skips the step.

        Only NumPy values are checked here. JAX arrays are checked later, by the compiled write.
        That write drops a bad step, and counts it in `stats(buffer).refused`.
        """
        discount = leaves[-1] if self._has_discount else None
        if isinstance(discount, np.ndarray) and not isinstance(mask, jax.Array):
            values = discount if mask is None else discount[mask]
            if not (finite := np.isfinite(values)).all():
                raise ValueError(f"{self._name}.discount must be finite, got {values[~finite][0]}.")

    def _count_steps(self, steps: PyTree) -> int:
        if self._transitions:
            name, leaf = "transitions.terminated", steps.terminated
        else:
            name, _, leaf = self.schema.pair(steps)[0]
        shape = arrays.as_array(name, leaf).shape
        if not shape:
            raise ValueError(
                f"{name} has shape (), but extend needs a leading time axis on every leaf. For one "
                f"step use add."
            )
        return shape[0]


def check_steps(
    store: Store, steps: PyTree, mask: Any, priority: Any, has_time_axis: bool
) -> CheckedSteps:
    checker = _checker_for(store, has_time_axis)
    leaves, mask, rows = checker.leaves(steps, mask)
    checker.check_discount(leaves, mask)
    if priority is not None:
        priority = check_priorities(
            store, priority, rows, "step" if has_time_axis else "environment"
        )
    return CheckedSteps(checker.schema.unflatten(checker.guard_gradients(leaves)), mask, priority)


def check_priorities(store: Store, priority: Any, shape: Shape, one_for_each: str) -> AnyArray:
    """Checks that `store` has priorities and that the new ones have `shape`. Returns float32s."""
    check_prioritized(store, "set")
    return check_float32("priority", priority, shape, one_for_each)


def check_float32(name: str, values: Any, shape: Shape, one_for_each: str) -> AnyArray:
    """Checks that priorities or scores have `shape`, and returns them as float32.

    A finite float64 value that is too large for float32 is clipped, so that it stays finite.
    """
    array = arrays.real_array(name, values)
    if array.shape != shape:
        raise ValueError(
            f"{name} has shape {array.shape}, expected {shape}: one for each {one_for_each}."
        )
    if array.dtype == np.float64:
        xp: Any = np if isinstance(array, np.ndarray) else jnp
        array = xp.where(xp.isfinite(array), array.clip(-_FLOAT32_MAX, _FLOAT32_MAX), array)
    return array if array.dtype == np.float32 else array.astype(np.float32)


def _checker_for(store: Store, has_time_axis: bool) -> StepChecker:
    """Returns a cached `StepChecker`, because building one takes longer than adding a step."""
    # Buffers with equal keys can share a checker. `jax.tree.structure` includes the buffer's static
    # fields, so it differs between buffers that store different shapes or dtypes.
    key = has_time_axis, store.num_envs, jax.tree.structure(store)
    if (checker := _checkers.get(key)) is None:
        if len(_checkers) >= _MAX_CACHED_CHECKERS:
            _checkers.clear()
        differentiable = "differentiable" in store._options
        checker = _checkers[key] = StepChecker(
            store._spec, key[1], store._has_episodes, has_time_axis, differentiable
        )
    return checker


def is_flashbax_state(value: Any) -> bool:
    """Returns whether `value` is a state of flashbax, or of the drop-in for flashbax."""
    return dataclasses.is_dataclass(value) and {"experience", "is_full"} <= {
        field.name for field in dataclasses.fields(value)
    }


def as_draw(index: Any, name: str = "index") -> Draw:
    """Returns a `Draw` as it is, and an `Index` as a `Draw` whose other fields are None."""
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


def _as_transition(name: str, steps: Any) -> Transition:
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
    mask = arrays.mask(mask, axes)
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
    pytrees.check_structure("example.next_obs", next_obs, "example.obs", obs)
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


class GradientGuard:
    """Raises TypeError if JAX differentiates an array that loses its gradient when it is stored.

    Some floats are stored as the bits of integers, whose gradient would silently be 0. `in_header`
    has the paths, such as `("reward",)`, of those that `differentiable=True` would store as floats.
    """

    def __init__(
        self, name: str, spec: PyTree, in_header: tuple[tuple[str, ...], ...] = ()
    ) -> None:
        self._messages = {}
        for number, (path, leaf) in enumerate(jax.tree_util.tree_leaves_with_path(spec)):
            if names_of(path) in in_header:
                remedy = "make the buffer with init(..., differentiable=True)"
            elif stored_dtype(leaf.dtype) != leaf.dtype:
                remedy = (
                    f"store it as float16 or float32 instead of {leaf.dtype}, which has no "
                    f"gradient even in a buffer with differentiable=True"
                )
            else:
                continue
            self._messages[number] = (
                f"No gradient can flow through the stored {name}{jax.tree_util.keystr(path)}. If "
                f"you need that gradient, {remedy}. Otherwise, apply jax.lax.stop_gradient to the "
                f"value before you store it."
            )

    def __call__(self, leaves: list[Any]) -> list[Any]:
        """Returns the arrays in `leaves` with the same values."""
        leaves = [*leaves]
        for number, message in self._messages.items():
            if is_traced(leaves[number]):
                leaves[number] = _forbid_gradient(leaves[number], message)
        return leaves


def _forbid_gradient(value: jax.Array, message: str) -> jax.Array:
    """Returns `value` through an identity function that raises when JAX differentiates it."""

    def check(values: tuple[jax.Array], tangents: tuple[Any]) -> tuple[jax.Array, Any]:
        if not isinstance(tangents[0], SymbolicZero) and tangents[0].dtype != jax.dtypes.float0:
            raise TypeError(message)
        return values[0], tangents[0]

    identity: Any = jax.custom_jvp(lambda value: value)
    identity.defjvp(check, symbolic_zeros=True)
    return identity(value)
