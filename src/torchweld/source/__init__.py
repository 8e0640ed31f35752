"""Finding a function's source, and rewriting a private twin of it."""
