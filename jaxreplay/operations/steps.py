"""Validates the steps and priorities that a user writes to a buffer or ring."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.aliases import AnyArray, PyTree, Shape
from jaxreplay.checks import arrays, trees
from jaxreplay.checks.records import as_transition, check_mask, has_transitions, without_masks
from jaxreplay.checks.repeats import RepeatChecker
from jaxreplay.operations.gradients import GradientGuard
from jaxreplay.records import Transition
from jaxreplay.storage import Metadata, Store, check_prioritized

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_MAX_CACHED_CHECKERS = 256
_checkers: dict[Any, "StepChecker"] = {}


class CheckedSteps(NamedTuple):
    """The validated arguments of `add` or `extend`. `mask` and `priority` are None if not given."""

    steps: PyTree
    mask: Any
    priority: Any


class StepChecker:
    """Checks that steps have the structure, shapes and dtypes that a buffer or ring stores.

    A checker is slow to build, so callers build it once and reuse it.

    Args:
        spec: The shapes and dtypes of one step.
        num_envs: The length of the environment axis, or None if there is no such axis.
        transitions: Whether the steps are a buffer's `Transition`s, and not a ring's items.
        has_time_axis: Whether the steps have a leading time axis, as they do in `extend`.
        differentiable: Whether the buffer was made with `differentiable=True`.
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
        self.schema = trees.Schema(self._name, spec)
        in_header = (("reward",), ("discount",)) if transitions and not differentiable else ()
        self.guard_gradients = GradientGuard(self._name, spec, in_header)
        self.envs = arrays.Axes.of({"num_envs": num_envs})

    def leaves(self, steps: PyTree, mask: Any) -> tuple[list[AnyArray], Any, Shape]:
        """Validates `steps` and `mask`, and returns `(arrays, mask, shape)`.

        `arrays` is the flat list of the arrays in `steps`. `shape` gives the leading axes that they
        all share, such as `(num_envs,)` for `add` or `(time, num_envs)` for `extend`.
        """
        steps, own_masks = self.without_masks(steps)
        if self._transitions:
            steps = as_transition(self._name, steps)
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
            step = as_transition(self._name, step)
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
    """Validates the arguments of `add`, or the arguments of `extend` if `has_time_axis` is true."""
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
    """Returns the `StepChecker` that validates steps for this buffer or ring.

    Checkers are cached, because building one takes longer than adding a step.
    """
    # Buffers with equal keys can share a checker. `jax.tree.structure` includes the buffer's static
    # fields, so it differs between buffers that store different shapes or dtypes.
    key = has_time_axis, store.num_envs, jax.tree.structure(store)
    if (checker := _checkers.get(key)) is None:
        if len(_checkers) >= _MAX_CACHED_CHECKERS:
            _checkers.clear()
        metadata = Metadata(store)
        checker = _checkers[key] = StepChecker(
            metadata.spec, key[1], metadata.has_episodes, has_time_axis, metadata.differentiable
        )
    return checker
