"""Classifiers that score a probe against enrolled speakers. All implement `base.Classifier`."""
