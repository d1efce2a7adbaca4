"""Samplers: which transitions are read."""
