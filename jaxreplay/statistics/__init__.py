"""Means and variances, for advantages and for observations."""
