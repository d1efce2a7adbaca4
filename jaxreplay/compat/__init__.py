"""Other libraries' interfaces, over this one's public functions."""
