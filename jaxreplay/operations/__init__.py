"""The public functions that make, change or ask about a store, or join a sampler to a view."""
