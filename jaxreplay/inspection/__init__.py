"""Functions that run on the host and show a user what a buffer, ring or pool contains."""
