"""Collects the steps of a Python loop in NumPy, which avoids one call into JAX for each step."""

from __future__ import annotations

import dataclasses
import functools
import operator
import threading
from typing import Any

import jax
import numpy as np
from flax import struct

from jaxreplay.aliases import AnyArray, ArrayLike, PyTree, Shape
from jaxreplay.checks import arrays, scalars
from jaxreplay.checks.scalars import keys_from_data
from jaxreplay.core.validate import StepChecker, describe_example, describe_item
from jaxreplay.records import Transition

# The quick check cannot accept some input, such as lists. After such a step it is not tried for
# this many steps, because trying it every time would slow down a loop that always passes lists.
_PAUSE_STEPS = 32


class Staging:
    """Collects steps in NumPy on the host, so that one `extend` can add them to a buffer or ring.

    In a Python loop, the overhead of a call into JAX takes longer than adding one step. To avoid
    that overhead, add each step to a `Staging`. Then pass the result of `take()` to your jitted
    update function, and call `extend` there. The buffer ends up exactly as if you had called
    `jaxreplay.add` for each step.

    Unlike a buffer, a `Staging` is mutable. `len(staging)` is the number of steps that it contains.
    Any thread may call `add` and `take`, and each added step is in exactly one result of `take`.

    Args:
        example: The example that you gave to `init` or `init_ring`. A `Transition` is treated as
            `init` treats it, so for instance its flags become booleans.
        steps: The largest number of steps that you will add between two calls of `take`.
        num_envs: The `num_envs` that you gave to `init` or `init_ring`.

    Example:
        >>> example = jrp.Transition(0, 0, 0.0, False, False, 0)
        >>> buffer, staging = jrp.init(example, capacity=100), jrp.Staging(example, steps=4)
        >>> for t in range(3):
        ...     staging.add(jrp.Transition(t, 0, 1.0, False, False, t + 1))
        >>> buffer = jax.jit(jrp.extend)(buffer, staging.take())
        >>> int(jrp.size(buffer)), len(staging)
        (3, 0)
    """

    def __init__(
        self, example: Transition | PyTree, steps: int, *, num_envs: int | None = None
    ) -> None:
        is_transition = isinstance(example, Transition)
        spec = describe_example(example) if is_transition else describe_item(example)
        num_envs = scalars.num_envs(num_envs)
        self._checker = StepChecker(spec, num_envs, is_transition, has_time_axis=False)
        rows = scalars.whole_number("steps", steps), *self._checker.envs.shape
        self._packing = _Packing.of(spec, rows)
        self._packed, self._count = self._packing.zeros(), 0
        self._prepare()

    def _prepare(self) -> None:
        """Creates the attributes that a copy or a pickle leaves out."""
        # One NumPy array for each field of a step, and one for the mask. They are views of
        # `_packed`, so `add` stores a step by writing to them.
        *self._columns, self._mask = self._packing.split(self._packed)
        self._quick = HostChecker(self._checker, self._packing.host_specs[:-1])
        self._lock = threading.Lock()  # guards `_count` and the contents of `_packed`

    def __getstate__(self) -> dict[str, Any]:
        # A lock cannot be copied. Copying the views would make them separate arrays, and `add`
        # would then not write to `_packed`.
        with self._lock:
            contents = {"_packed": tuple(map(np.copy, self._packed)), "_count": self._count}
        return {"_checker": self._checker, "_packing": self._packing, **contents}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._prepare()

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"Staging({self._count} of {self._packing.rows[0]} steps)"

    def add(self, transition: Transition | PyTree, *, mask: ArrayLike | None = None) -> None:
        """Copies one step from each environment into this `Staging`.

        If the call raises an error, the `Staging` is unchanged.

        Args:
            transition: A step, as you would pass it to `jaxreplay.add`. Each leaf has the shape
                `[num_envs, ...]`, or `[...]` without `num_envs`. JAX arrays are copied to the host.
            mask: Booleans of shape `[num_envs]`. Nothing is added for an environment whose entry is
                false.

        Raises:
            OverflowError: If the `Staging` already contains `steps` steps.

        Example:
            >>> staging = jrp.Staging({"value": 0.0}, steps=8, num_envs=2)
            >>> staging.add({"value": [1.0, 2.0]}, mask=[True, False])
            >>> staging
            Staging(1 of 8 steps)
        """
        values, mask, _ = self._quick.check(transition, mask)
        with self._lock:
            row = self._count
            if row == len(self._mask):
                raise OverflowError(
                    f"This Staging is full, with {row} steps. Empty it first, with "
                    f"buffer = jaxreplay.extend(buffer, staging.take()), or "
                    f"create it with a larger value of steps."
                )
            for column, value in zip(self._columns, values, strict=True):
                column[row] = value
            # The mask is written last, so that Ctrl-C cannot leave half a step to be added.
            self._mask[row] = True if mask is None else mask
            self._count = row + 1

    def take(self) -> Staged:
        """Returns the collected steps for `extend`, and empties this `Staging`.

        Returns:
            A `Staged`, which is a pytree of NumPy arrays. The arrays are copies, so later calls of
            `add` do not change them. Their shapes do not depend on how many steps were collected,
            so a jitted function that takes them compiles only once.

        Example:
            >>> staging = jrp.Staging(0, steps=4)
            >>> staging.add(7)
            >>> ring = jrp.extend(jrp.init_ring(0, capacity=8), staging.take())
            >>> int(jrp.size(ring)), int(jrp.peek(ring).data[0])
            (1, 7)
        """
        with self._lock:
            staged = Staged(tuple(map(np.copy, self._packed)), self._packing)
            # The old steps stay in the other arrays, but the mask makes `extend` skip them.
            self._mask[:], self._count = False, 0
        return staged


class HostChecker:
    """Validates steps and converts them to NumPy, quickly if they look like earlier steps.

    `prepare` is applied to a step and its mask before the full checks.
    """

    def __init__(self, checker: StepChecker, spec: PyTree, prepare: Any = lambda x: x) -> None:
        self._checker, self._prepare = checker, prepare
        self._repeats = checker.repeat_checker([leaf.dtype for leaf in host_specs(spec)])
        self._pause = 0  # the number of steps until the quick check is tried again

    def check(self, transition: PyTree, mask: Any) -> tuple[list[Any], Any, Shape]:
        """Returns one step's flat list of values, its mask and their leading axes."""
        if self._pause > 0:
            self._pause -= 1
            return self.check_fully(transition, mask)
        step, masks = self._checker.without_masks(transition)
        values, has_few_masks = self._checker.unchecked_values(step), len(masks) <= 1
        masks += [] if mask is None else [mask]
        plain_mask = has_few_masks and all(map(self._is_plain, masks))
        if plain_mask and self._repeats.accepts(values):
            mask = functools.reduce(operator.and_, masks) if masks else None
            return values, mask, self._checker.envs.shape
        checked = self.check_fully(transition, mask)
        if not (self._repeats.remember(values) and plain_mask):
            self._pause = _PAUSE_STEPS
        return checked

    def check_fully(self, transition: PyTree, mask: Any) -> tuple[list[Any], Any, Shape]:
        checked, mask, shape = self._checker.leaves(*self._prepare((transition, mask)))
        leaves = [leaf if type(leaf) is np.ndarray else _fetch(leaf) for leaf in checked]
        mask = mask if mask is None or type(mask) is np.ndarray else _fetch(mask)
        self._checker.check_discount(leaves, mask)
        return leaves, mask, shape

    def _is_plain(self, mask: Any) -> bool:
        is_numpy = type(mask) is np.ndarray or type(mask) is np.bool_
        return is_numpy and mask.dtype == bool and mask.shape == self._checker.envs.shape


def host_specs(spec: PyTree) -> list[jax.ShapeDtypeStruct]:
    """Returns the leaves of `spec` as NumPy has them. A PRNG key is the integers of its data."""
    leaves = jax.tree.leaves(spec)
    return [
        jax.eval_shape(jax.random.key_data, x) if scalars.is_key(x.dtype) else x for x in leaves
    ]


def _fetch(array: Any) -> Any:
    if scalars.is_traced(array):
        raise TypeError(
            "Staging lives on the host, so it cannot take a traced step. Inside jit, scan or vmap, "
            "call jaxreplay.add."
        )
    return np.asarray(jax.random.key_data(array) if scalars.is_key(array.dtype) else array)


class Staged(struct.PyTreeNode):
    """The steps that `Staging.take` returns, packed into a pytree that you pass to `extend`.

    You can pass a `Staged` as an argument to a jitted function. Its fields are private.

    Example:
        >>> staging = jrp.Staging(0, steps=4)
        >>> staging.add(7)
        >>> staged = staging.take()
        >>> int(jrp.size(jax.jit(jrp.extend)(jrp.init_ring(0, capacity=8), staged)))
        1
    """

    # The steps' arrays, flattened and joined into one `[steps, num_envs, elements]` array for each
    # dtype. A jitted call is faster with a few array arguments than with many.
    _packed: tuple[AnyArray, ...]
    _packing: _Packing = struct.field(pytree_node=False)

    def unpack(self, num_envs: int | None, mask: ArrayLike | None) -> tuple[PyTree, AnyArray]:
        """Returns `(steps, mask)` for `extend`. The mask is false for unfilled rows."""
        if (own := (*self._packing.rows, None)[1]) != num_envs:
            raise ValueError(
                f"The Staging was made with num_envs={own}, but the buffer with "
                f"num_envs={num_envs}. Pass the same num_envs to both."
            )
        steps, added = self._packing.as_tree(self._packing.split(self._packed))
        mask = arrays.mask(mask, arrays.Axes(shape=added.shape, hints=False))
        return steps, added if mask is None else added & mask


def reject_staged(steps: Any) -> None:
    if isinstance(steps, (Staging, Staged)):
        raise TypeError(
            "To add the steps in a Staging, call jaxreplay.extend(buffer, staging.take())."
        )


@dataclasses.dataclass(frozen=True)
class _Packing:
    """Joins a step's flattened arrays and its mask into one array for each dtype.

    Every array argument makes a jitted call slower.
    """

    rows: Shape  # (steps, num_envs), or (steps,) without num_envs
    structure: Any
    dtypes: tuple[Any, ...]
    # The shape and dtype of each of a step's arrays in NumPy. NumPy has no dtype for PRNG keys, so
    # a key is described as the integers that `jax.random.key_data` returns.
    host_specs: tuple[jax.ShapeDtypeStruct, ...]
    # One tuple for each dtype, with the positions in `host_specs` of the arrays of that dtype.
    groups: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, spec: PyTree, rows: Shape) -> _Packing:
        leaves, structure = jax.tree.flatten((spec, jax.ShapeDtypeStruct((), bool)))
        specs = host_specs(leaves)
        groups: dict[Any, tuple[int, ...]] = {}
        for number, leaf in enumerate(specs):
            groups[leaf.dtype] = *groups.get(leaf.dtype, ()), number
        return cls(rows, structure, (*(x.dtype for x in leaves),), (*specs,), (*groups.values(),))

    def zeros(self) -> tuple[np.ndarray, ...]:
        specs = [[self.host_specs[number] for number in group] for group in self.groups]
        return tuple(
            np.zeros((*self.rows, sum(x.size for x in own)), own[0].dtype) for own in specs
        )

    def split(self, packed: tuple[AnyArray, ...]) -> list[Any]:
        """Returns the original arrays and then the mask. In NumPy, they are views of `packed`."""
        leaves: list[Any] = [None] * len(self.dtypes)
        for array, group in zip(packed, self.groups, strict=True):
            end = 0
            for number in group:
                spec = self.host_specs[number]
                start, end = end, end + spec.size
                leaves[number] = array[..., start:end].reshape(array.shape[:-1] + spec.shape)
        return leaves

    def as_tree(self, leaves: list[Any]) -> tuple[PyTree, AnyArray]:
        """Turns the flat list of arrays from `split` into the pair `(pytree of steps, mask)`."""
        typed = [
            keys_from_data(leaf, dtype) if scalars.is_key(dtype) else leaf
            for leaf, dtype in zip(leaves, self.dtypes, strict=True)
        ]
        return jax.tree.unflatten(self.structure, typed)
