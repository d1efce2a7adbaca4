"""Checks on what users pass in. They run before anything is compiled or written."""
