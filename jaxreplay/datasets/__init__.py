"""Functions that load offline datasets into a buffer, and export a buffer as a Minari dataset."""

from jaxreplay.datasets.convert import Summary
from jaxreplay.datasets.load import from_arrays, from_episodes
from jaxreplay.datasets.minari import from_minari, to_minari
from jaxreplay.datasets.vault_reader import from_vault

__all__ = ["Summary", "from_arrays", "from_episodes", "from_minari", "from_vault", "to_minari"]
