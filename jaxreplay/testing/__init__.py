"""Checks for users' own tests."""

from jaxreplay.testing.in_place import assert_in_place

__all__ = ["assert_in_place"]
