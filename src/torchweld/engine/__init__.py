"""The search, and the compiled wrapper."""
