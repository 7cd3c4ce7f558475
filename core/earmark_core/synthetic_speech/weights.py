"""Untrained weights: every score is −1."""

LOGIT_THRESHOLDS = (1.0, 1.0, 1.0, 1.0, 1.0)
ENCODED_WEIGHTS = "A" * 167440
