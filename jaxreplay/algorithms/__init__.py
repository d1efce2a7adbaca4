"""Returns, normalization, goals, epochs, mixed batches and resizing, which build on the core."""
