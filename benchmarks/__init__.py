"""Measurements of torchweld beside eager and torch.compile. Run them as modules from the repository's root."""
