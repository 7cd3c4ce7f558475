"""Open-set decisions from classifier scores: held-out trials, score normalization, calibration and error rates."""
