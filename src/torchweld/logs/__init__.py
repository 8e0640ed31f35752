"""Pasted text and trace folders, read into findings."""
