"""Identification, verification and fusion, with every check in one order."""
