"""Between a store's arrays and saved data: the tables of `save`, and users' own checkpoints."""
