"""Collects what a reader had to drop or assume, so that a whole dataset gives each warning once."""

import collections
import dataclasses
import warnings
from collections.abc import Iterator


@dataclasses.dataclass
class Findings:
    """What the user must be told about the episodes that were read so far.

    Attributes:
        lost_rewards: The number of dropped rows with a nonzero reward, keyed by a sentence that
            gives the cause and the fix.
        constant_discounts: The fractional value of each discount column that was not stored.
        done_column: The name of a "done" column that was assumed to flag only terminations.
        done_lengths: The number of episodes of each length that this column ended.
        longest: The length of the longest episode, however it ended.
        split_at: The name of a column that shows that an episode may go on in the next file.
    """

    lost_rewards: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    constant_discounts: dict[str, float] = dataclasses.field(default_factory=dict)
    done_column: str | None = None
    done_lengths: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    longest: int = 0
    split_at: str | None = None

    def warn(self, stacklevel: int = 3) -> None:
        """Gives the warnings. By default they point at the caller of the calling function."""
        for message in self._messages():
            warnings.warn(message, stacklevel=stacklevel)

    def _messages(self) -> Iterator[str]:
        for cause, count in (+self.lost_rewards).items():
            yield (
                f"The reader dropped {count:,} nonzero reward{'s' * (count > 1)}. {cause} To "
                f"accept the loss, pass incomplete_steps='drop'."
            )
        for name, value in self.constant_discounts.items():
            yield (
                f"data[{name!r}] is {value:g} wherever it is not 0, so it is taken for gamma and "
                f"is not stored. To store it as each step's discount, pass "
                f"columns={{{name!r}: 'step_discounts'}}. If you will pass gamma when you sample, "
                f"pass columns={{{name!r}: 'discounts'}} to silence this warning."
            )
        if done := self.done_column:
            count = self.done_lengths[self.longest]
            all_equal = count == self.done_lengths.total() >= 2 and self.longest > 1
            # Some short episodes often share the greatest length by coincidence, so they are a
            # sign of a time limit only if all of them do.
            if all_equal or (count >= 3 and self.longest >= 20):
                yield (
                    f"data[{done!r}] is read as terminations, but {count} episodes end after "
                    f"exactly {self.longest} steps and no episode is longer, so these ends look "
                    f"like time limits. If they are, pass columns={{{done!r}: 'ends'}} and "
                    f"max_episode_steps={self.longest}. If not, pass "
                    f"columns={{{done!r}: 'terminated'}} to silence this warning."
                )
        if start := self.split_at:
            yield (
                f"According to data[{start!r}], an item of episodes begins in the middle of an "
                f"episode, but nothing shows that it continues the item before it, so the two were "
                f"not joined. If the items are consecutive, concatenate them and use from_arrays. "
                f"If not, pass columns={{{start!r}: 'starts'}} to silence this warning."
            )
