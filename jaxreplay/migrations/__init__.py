"""Code that is needed only to open data that another release or platform stored."""
