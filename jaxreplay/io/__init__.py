"""Checkpoints. Their format is in docs/checkpoints.md."""
