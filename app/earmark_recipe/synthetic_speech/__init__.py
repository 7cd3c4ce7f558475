"""Training of the synthetic speech detector: `generate` builds the corpus, and `train` fits the network."""
