"""Decoding of uploaded audio, and encoding of stored audio."""
