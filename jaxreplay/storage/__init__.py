"""Private layout of a buffer. Every array's leading axis runs over the environments, in order."""
