"""Diarization of whole recordings."""
