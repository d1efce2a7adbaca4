"""Checks on what users pass in. They run at trace time, before anything is written."""
