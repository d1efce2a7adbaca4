"""The backward pass over time that the estimators share, and so their episode boundaries."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxreplay.checks import options
from jaxreplay.compiling import vary_with
from jaxreplay.records import PyTree
from jaxreplay.returns import inputs


class Later(NamedTuple):
    """What step t + 1 hands to step t."""

    linked: jax.Array  # step t + 1 is there, is valid and is of the same episode
    value: jax.Array  # 0 unless `linked`


# Takes a `Later`, then one step of each series and the coefficients by keyword. Returns what it
# hands to the step before, and its results.
Rule = Callable[..., tuple[jax.Array, PyTree]]


def estimate(
    rule: Rule,
    series: dict[str, Any],
    flags: tuple[Any, Any, Any],
    fractions: dict[str, Any],
    **limits: Any,
) -> PyTree:
    """Checks an estimator's input, and applies its rule from the last step to the first.

    The rule sees 0 for all that must be dropped, so no NaN there reaches a result or a gradient.
    `flags` are `terminated`, `truncated` and `valid`.
    """
    series = dict(zip(series, inputs.check_series(**series), strict=True))
    shape, (terminated, truncated, valid) = series["reward"].shape, flags
    checked = (
        inputs.check_flags("terminated", terminated, shape),
        inputs.optional_flags("truncated", truncated, shape),
        inputs.optional_flags("valid", valid, shape),
    )
    coefficients = {name: options.scalar(name, x, maximum=1) for name, x in fractions.items()}
    return _backward(rule, series, checked, coefficients | limits)


@functools.partial(jax.jit, static_argnames="rule")
def _backward(
    rule: Rule, series: dict[str, jax.Array], flags: PyTree, coefficients: dict[str, jax.Array]
) -> PyTree:
    series = dict(zip(series, inputs.widen(*series.values()), strict=True))
    dtype, shape = series["reward"].dtype, series["reward"].shape[1:]
    coefficients = {name: value.astype(dtype) for name, value in coefficients.items()}

    def step(later: Later, xs: Any) -> tuple[Later, PyTree]:
        now, (terminated, truncated, valid) = xs
        terminated = inputs.spread(terminated, later.value)
        valid = inputs.spread(valid, later.value, default=True)
        goes_on = valid & ~terminated & ~inputs.spread(truncated, later.value)
        now = {
            name: jnp.where(valid & ~terminated if name == "next_value" else valid, value, 0)
            for name, value in now.items()
        }
        later = Later(goes_on & later.linked, jnp.where(goes_on, later.value, 0))
        handed, results = rule(later, **now, **coefficients)
        return vary_with(Later(valid, handed), later), results

    nothing = Later(jnp.zeros(shape, bool), jnp.zeros(shape, dtype))
    xs = series, flags
    return jax.lax.scan(step, vary_with(nothing, (xs, coefficients)), xs, reverse=True)[1]
