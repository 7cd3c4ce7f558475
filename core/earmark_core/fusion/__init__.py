"""Classifier fusion: score normalization, opinion pools, voting and weight estimation."""
