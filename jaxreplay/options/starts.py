"""The rule that limits where draws may start."""

from __future__ import annotations

import dataclasses

import jax

from jaxreplay.checks import scalars


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class Starts:
    """Given to `init` or `init_ring`, limits every draw to the steps that meet all of these.

    Writes keep the set of eligible starts up to date, so chances and weights are exact.

    Attributes:
        length: The start and the `length - 1` steps after it are held.
        burn_in: So are the `burn_in` steps before it.
        cross_episodes: Whether that window may reach into other episodes. In a ring it always may.
        period: Only every `period`-th step is a start, counted from its episode's first step or,
            with `cross_episodes`, from its environment's.
        full_stack: The start's frame stack needs no padding.
        episodes: The start is the first step of an episode that has ended and is held whole. Of the
            other conditions this takes only `length`, as the shortest episode to draw.

    Example:
        >>> t, zeros = jnp.arange(7), jnp.zeros(7, int)
        >>> buffer = jrp.init(jrp.Transition(0, 0, 0.0, False, False, 0), 5, starts=jrp.Starts(3))
        >>> buffer = jrp.extend(buffer, jrp.Transition(t, zeros, zeros, zeros, zeros, t + 1))
        >>> sorted(set(jrp.sample(buffer, jax.random.key(0), 100).obs.tolist()))
        [2, 3, 4]
    """

    length: int = 1
    _: dataclasses.KW_ONLY
    burn_in: int = 0
    cross_episodes: bool = False
    period: int = 1
    full_stack: bool = False
    episodes: bool = False

    def __post_init__(self) -> None:
        normalized = {
            "length": scalars.whole_number("Starts' length", self.length),
            "burn_in": scalars.whole_number("Starts' burn_in", self.burn_in, minimum=0),
            "cross_episodes": scalars.switch("cross_episodes", self.cross_episodes),
            "period": scalars.whole_number("Starts' period", self.period),
            "full_stack": scalars.switch("full_stack", self.full_stack),
            "episodes": scalars.switch("episodes", self.episodes),
        }
        for field, value in normalized.items():
            object.__setattr__(self, field, value)
        if self.episodes and (
            self.burn_in or self.cross_episodes or self.period > 1 or self.full_stack
        ):
            raise ValueError(
                "With episodes=True every start is an episode's first step, so Starts takes no "
                "burn_in, cross_episodes, period or full_stack."
            )

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value}" for name, value in settings_of(self).items())
        return f"{type(self).__qualname__}({settings})"


def settings_of(starts: Starts) -> dict[str, int]:
    """As checkpoints record them. Those of release 0.1 have no `episodes`, and must still match."""
    return {name: value for name, value in vars(starts).items() if name != "episodes" or value}
