"""Training recipe for the built-in speaker network. Requires PyTorch: install `earmark[train]`."""
