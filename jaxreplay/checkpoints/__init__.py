"""Saving and loading. docs/format.md describes the file format."""
