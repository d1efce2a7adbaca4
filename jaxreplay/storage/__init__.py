"""Private layout of a buffer. Every array has the environment as its leading axis."""
