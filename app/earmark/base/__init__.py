"""Settings, the error catalog, metrics, logging, the executor and ids."""
