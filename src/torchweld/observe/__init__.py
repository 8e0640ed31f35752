"""Saving what a call changes, and putting it back."""
