"""Dividing a buffer's transitions into a training set and a validation set."""

from __future__ import annotations

from typing import Any

from jaxreplay.aliases import Key, Scalar
from jaxreplay.checks import scalars
from jaxreplay.options import Starts
from jaxreplay.storage import Metadata, Split, Store, make_split


def validation_split(key: Key, share: Scalar) -> tuple[Split, Split]:
    """Returns a random split of any buffer's transitions into a training and a validation side.

    Pass one side as `split=` to `sample`, `draw` or `draw_epoch`, to draw from that side only. A
    transition's side depends only on the key, its environment and the number of transitions that
    the environment added before it. So a transition never changes sides as the buffer fills or
    `resize` changes its capacity. In each environment, the size of the validation side is within
    two transitions of the requested share.

    An n-step return or a sequence would run on into steps of the other side, so `sample` and
    `sample_sequences` raise ValueError for those. To read several steps, make the buffer with
    `Starts(episodes=True)`. The split then holds out whole episodes, and every draw is an
    episode's first step. To read from other steps, move the draws with `shift`.

    Args:
        key: One PRNG key. The same key and share give the same split, so keep the key, or the two
            sides, for as long as you need the split.
        share: The fraction of transitions on the validation side, in [0, 1]. It is rounded to a
            multiple of 2**-16, and may be traced.

    Returns:
        The pair `(train, validation)`, each of which is a `Split`.

    Example:
        >>> ring = jrp.extend(jrp.init_ring(0, 100), jnp.arange(100))
        >>> train, validation = jrp.validation_split(jax.random.key(0), 0.25)
        >>> seen = set(jrp.sample(ring, jax.random.key(1), 500, split=train).data.tolist())
        >>> seen & set(jrp.sample(ring, jax.random.key(2), 500, split=validation).data.tolist())
        set()
    """
    return make_split(scalars.prng_key(key), scalars.scalar("share", share, maximum=1))


def check_split(split: Any) -> Split | None:
    """Returns `split` if it is a `Split` or None, and raises `TypeError` otherwise."""
    if split is not None and not isinstance(split, Split):
        raise TypeError(
            f"split must be one side of `train, validation = validation_split(key, 0.1)`, got "
            f"{type(split).__name__}. Pass split=train or split=validation."
        )
    return split


def check_stays_on_side(
    store: Store, length: int, burn_in: int, cross_episodes: bool, read: str
) -> None:
    """Raises ValueError if a read of several steps could include both sides of a split.

    `read` names the argument that asks for those steps, such as "n_step=3".
    """
    starts, steps = Metadata(store).starts or Starts(), burn_in + length
    if steps == 1 or (starts.episodes and not cross_episodes):
        return
    # Each start owns `period` steps, which begin with its burn-in. Without `cross_episodes`, the
    # last start of an episode may be closer than the period.
    if starts.cross_episodes and burn_in <= starts.burn_in <= starts.period - length:
        return
    remedy = (
        "starts=Starts(episodes=True), so that whole episodes are held out. Every draw is then an "
        "episode's first step, so read whole episodes, or move each draw to a random step with "
        "shift"
    )
    if not Metadata(store).has_episodes or cross_episodes:
        remedy = (
            f"starts=Starts({length}, burn_in={burn_in}, period={steps}, cross_episodes=True), so "
            f"that no reads overlap"
        )
    raise ValueError(
        f"{read} reads {steps} consecutive steps, but split= chooses only one of them, so the "
        f"others could be on the other side of the split. Read single steps, or make the buffer "
        f"with {remedy}."
    )
