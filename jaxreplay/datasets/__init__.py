"""Offline datasets: filling a buffer from one, and exporting a buffer as one."""

from jaxreplay.datasets.flat import from_arrays
from jaxreplay.datasets.minari_export import to_minari
from jaxreplay.datasets.minari_import import from_minari

__all__ = ["from_arrays", "from_minari", "to_minari"]
