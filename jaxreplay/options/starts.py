"""The option that restricts sampling to steps that begin a complete sequence or an episode."""

from __future__ import annotations

import dataclasses

import jax

from jaxreplay.checks import scalars


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class Starts:
    """Restricts sampling to certain steps, such as the steps that begin a complete sequence.

    Pass a `Starts` to `init` or `init_ring`. A step is then sampled only if it meets all the
    conditions below, and such a step is called a start. The buffer keeps track of its starts as you
    add steps, so the sampling probabilities and importance weights that it reports are exact.

    Attributes:
        length: The start and the `length - 1` steps after it must be stored.
        burn_in: This many steps before the start must also be stored.
        cross_episodes: Whether the `burn_in + length` steps may span more than one episode. If this
            is False, they must all be in the start's episode. For a ring it is always true.
        period: Only every `period`-th step is a start. Steps are counted from the first step of
            their episode, or with `cross_episodes` from the first step of their environment.
            Without `cross_episodes`, the sequence that ends with an episode's last step is allowed
            too, so that the final reward can always be sampled.
        full_stack: Whether a start must be far enough into its episode that its frame stack has no
            padding.
        episodes: Whether a start must be the first step of an episode that has ended and is
            completely stored. `length` is then the length of the shortest episode to sample, and
            the other options must keep their defaults.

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
    """Returns the options of a `Starts` as a dict, which is how a checkpoint saves them.

    `episodes` is left out when it is False. Release 0.1 had no such option, and a checkpoint from
    that release must still match the dict of a `Starts` with the same settings.
    """
    return {name: value for name, value in vars(starts).items() if name != "episodes" or value}
