"""The checks that a compiled variant passes before it is trusted."""
