"""Samplers, which say *which* transitions are read. Each returns a `Draw` or an `Index`."""
