"""Deployments, browsers, corpora, fault injection and fuzzing, shared by tests and benchmarks."""
