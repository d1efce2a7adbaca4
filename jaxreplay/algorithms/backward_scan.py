"""The backward scan over time that GAE and the other recursive estimators share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxreplay.aliases import PyTree
from jaxreplay.checks import scalars
from jaxreplay.checks.series import (
    check_alike,
    check_flags,
    optional_discount,
    optional_flags,
    spread,
    widen,
)
from jaxreplay.xla.jitting import jit
from jaxreplay.xla.sharding import vary_with

# `rule(later, **inputs) -> (carry, results)` computes step t of an estimator, such as GAE.
# `later.value` is step t + 1's carry. `carry` must have the form `a + b * later.value`, or the
# parallel scan gives wrong results.
Rule = Callable[..., tuple[jax.Array, PyTree]]


class Later(NamedTuple):
    """What step t knows about step t + 1.

    `linked` says whether that step exists, is not padding, and is in the same episode. `value` is
    what it passed back, or 0 if it is not linked.
    """

    linked: jax.Array
    value: jax.Array


def estimate(
    rule: Rule,
    series: dict[str, Any],
    flags: tuple[Any, Any, Any],
    discount: Any,
    fractions: dict[str, Any],
    skip: Any = None,
    **limits: Any,
) -> PyTree:
    """Validates an estimator's arguments, and applies `rule` from the last step to the first.

    `rule` returns what it passes to the step before, and its results. It takes the `[time, ...]`
    arrays in `series`, the scalars in `fractions`, which must lie in [0, 1], and the checked
    scalars in `limits`. Inputs that must be ignored, such as `next_value` after termination, are
    replaced by 0 first, so a NaN in them reaches neither a result nor a gradient.
    """
    series = check_alike(**series)
    shape, (terminated, truncated, valid) = series["reward"].shape, flags
    checked = (
        check_flags("terminated", terminated, shape),
        optional_flags("truncated", truncated, shape),
        optional_flags("valid", valid, shape),
        optional_flags("skip", skip, shape),
    )
    discount = optional_discount(discount, shape)
    coefficients = {name: scalars.scalar(name, x, maximum=1) for name, x in fractions.items()}
    return _backward(rule, series, checked, discount, coefficients | limits)


@jit("rule")
def _backward(
    rule: Rule,
    series: dict[str, jax.Array],
    flags: PyTree,
    discount: jax.Array | None,
    coefficients: dict[str, jax.Array],
) -> PyTree:
    series = dict(zip(series, widen(*series.values()), strict=True))
    dtype, shape = series["reward"].dtype, series["reward"].shape[1:]
    coefficients = {name: value.astype(dtype) for name, value in coefficients.items()}
    discount = None if discount is None else spread(discount.astype(dtype), series["reward"])

    def prepared(xs: PyTree, terminates_later: jax.Array | None = None) -> _Inputs:
        """Returns `rule` with its inputs (`reward`, `gamma` and so on) filled in, as a `_Inputs`.

        Inputs that must not affect the result are set to 0 first. These are all inputs of an
        invalid or skipped step, and `next_value` of a terminated step.

        `terminates_later` says whether the episode terminates on one of the skipped steps right
        after this step. If `xs` has all the time steps, it is computed here instead.
        """
        inputs, (terminated, truncated, valid, skip), discount = xs
        terminated, gamma = spread(terminated, inputs["reward"]), coefficients["gamma"]
        valid, truncated = spread(valid, terminated, default=True), spread(truncated, terminated)
        skipped_termination = None
        if skip is not None:
            skip = spread(skip, valid)
            # A skipped step with a flag becomes padding, which truncates the step before it. That
            # step must also not bootstrap after a termination, unless it had ended its own episode.
            valid, skipped_termination = valid & ~skip, valid & skip & terminated
            skip &= ~terminated & ~truncated
            if terminates_later is None:
                terminates_later = _next_step(_first_kept(skipped_termination, skip))
            terminated |= terminates_later & ~truncated
        if discount is not None:
            # Treat a step with a discount of 0 as terminated, so later steps are left out. Merely
            # multiplying them by 0 would not remove a NaN, because `0 * NaN` is NaN.
            gamma *= jnp.where(valid & ~terminated, discount, 0)
            terminated |= discount == 0
        inputs = {
            name: jnp.where(valid & ~terminated if name == "next_value" else valid, value, 0)
            for name, value in inputs.items()
        }
        continues = valid & ~terminated & ~truncated
        formula = functools.partial(rule, **inputs, **coefficients | {"gamma": gamma})
        return _Inputs(formula, valid, continues, skip, skipped_termination)

    def step_by_step(xs: PyTree) -> PyTree:
        def step(carry: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
            later, terminates_later = carry
            steps = prepared(x, terminates_later)
            passed_back, results = steps.apply(later)
            this = Later(steps.valid, passed_back), steps.skipped_termination
            return vary_with(steps.unless_skipped(this, carry), carry), results

        false = jnp.zeros(shape, bool)
        nothing = Later(false, jnp.zeros(shape, dtype)), None if flags[-1] is None else false
        return jax.lax.scan(step, vary_with(nothing, (xs, coefficients)), xs, reverse=True)[1]

    def in_log_depth(xs: PyTree) -> PyTree:
        nothing = vary_with(jnp.zeros_like(xs[0]["reward"]), (xs, coefficients))
        return _in_log_depth(prepared(xs), nothing)

    xs = series, flags, discount
    # `step_by_step` uses `lax.scan`, which fails on zero time steps under `jax.disable_jit()`. So
    # empty input goes to `in_log_depth`, which has no such problem.
    if not len(series["reward"]):
        return in_log_depth(xs)
    # A CPU loops over the time steps one by one. On a GPU or TPU, that loop would launch kernels
    # for every step, so those devices use a parallel scan over all steps instead.
    return jax.lax.platform_dependent(xs, cpu=step_by_step, default=in_log_depth)


class _Inputs(NamedTuple):
    """The formula of an estimator such as GAE, ready to apply to one time step or to all at once.

    Attributes:
        rule: The formula, with `reward`, `gamma` and its other inputs already filled in. Its one
            remaining argument is a `Later`, which holds the value computed at the next step.
        valid: Whether the step is real data, and not padding.
        continues: Whether the step is valid and does not end its episode.
        skip: Whether the step is skipped and has no flag, or None if no step is skipped. A skipped
            step is not valid.
        skipped_termination: Whether the step is skipped and terminated, or None like `skip`.
    """

    rule: Callable[[Later], tuple[jax.Array, PyTree]]
    valid: jax.Array
    continues: jax.Array
    skip: jax.Array | None
    skipped_termination: jax.Array | None

    def unless_skipped(self, usual: PyTree, if_skipped: PyTree) -> PyTree:
        if (skip := self.skip) is None:
            return usual
        return jax.tree.map(lambda x, y: jnp.where(skip, y, x), usual, if_skipped)

    def apply(self, later: Later) -> tuple[jax.Array, PyTree]:
        value = jnp.where(self.continues, later.value, 0)
        return self.rule(Later(self.continues & later.linked, value))


class _Span(NamedTuple):
    """The combined effect of several consecutive steps on a return or an advantage.

    Let `x` be the value, such as the advantage, just after these steps. The value at the start of
    these steps is then `offset + slope * x`.

    For one step of GAE, `offset` is the TD error and `slope` is `gamma * lam`.

    `linked` is false if one of the steps ends an episode or is padding. `x` is then ignored.
    """

    offset: jax.Array
    slope: jax.Array
    linked: jax.Array


def _in_log_depth(steps: _Inputs, zeros: jax.Array) -> PyTree:
    """Computes the results of all time steps with a parallel scan, which is fast on a GPU or TPU.

    Each step's value is `offset + slope * x`, where `x` is the next step's value. In GAE, for
    example, `advantage[t] = delta[t] + gamma * lam * advantage[t + 1]`. Two adjacent steps combine
    into one formula of the same form. So `lax.associative_scan` can combine pairs of steps, then
    pairs of pairs, and finish in O(log time) stages.
    """

    def join(later: _Span, earlier: _Span) -> _Span:
        # If an episode ends within `earlier`, the steps in `later` must have no effect. `where`
        # zeroes them. Multiplying them by 0 instead would let a NaN into the earlier episode.
        offset, slope = (jnp.where(earlier.linked, x, 0) for x in (later.offset, later.slope))
        linked = earlier.linked & later.linked
        return _Span(earlier.offset + earlier.slope * offset, earlier.slope * slope, linked)

    linked = _next_step(steps.valid if steps.skip is None else _first_kept(steps.valid, steps.skip))
    # Each step computes `offset + slope * x` from the next step's value `x`. One `jvp` at x = 0
    # finds both numbers: the output is `offset`, and the derivative is `slope`.
    offset, slope = jax.jvp(lambda x: steps.apply(Later(linked, x))[0], (zeros,), (zeros + 1,))
    # A skipped step passes the next step's value on unchanged.
    unchanged = _Span(zeros, zeros + 1, jnp.ones_like(linked))
    spans = steps.unless_skipped(_Span(offset, slope, steps.continues), unchanged)
    spans = jax.lax.associative_scan(join, spans, reverse=True)
    return steps.apply(Later(linked, _next_step(spans.offset)))[1]


def _next_step(values: jax.Array) -> jax.Array:
    return jnp.concatenate([values[1:], jnp.zeros_like(values[:1])])


def _first_kept(flags: jax.Array, skip: jax.Array) -> jax.Array:
    """For each step, returns the flag of the first step from there on that is not skipped.

    The result is false if all the remaining steps are skipped.
    """
    # The flag goes in the lowest bit of the step's number, so that one minimum finds both.
    time = jax.lax.broadcasted_iota(jnp.int32, flags.shape, 0)
    numbered = jnp.where(skip, 2 * len(flags), 2 * time + flags.astype(jnp.int32))
    return jax.lax.cummin(numbered, reverse=True) & 1 == 1
