"""Views, which say *what* is read at an index. They draw nothing."""
