"""The parts of a store. Each is a pytree that keeps one kind of thing for every environment."""
