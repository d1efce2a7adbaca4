"""Views: what is read at an index."""
