"""Audio fingerprinting, for the detection of replayed recordings."""
