"""One file for each repair."""
