"""Tools that make JAX and XLA update plain arrays in place, quickly, and on the right devices."""
