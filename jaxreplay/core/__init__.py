"""The functions that create, write and sample a buffer, ring or pool."""
