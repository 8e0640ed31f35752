"""Verified repairs, said again in plain torch as edits to the source text."""
