"""The public functions that create, change, query and sample a buffer, ring or pool."""
