"""Reproductions of the experiments of both papers on the evaluation corpus, for docs/papers.md."""
