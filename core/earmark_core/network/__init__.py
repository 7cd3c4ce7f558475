"""NumPy inference of the built-in speaker embedding network: input features and layers."""
