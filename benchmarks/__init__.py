"""Speed against peers. Run with `make bench`."""
