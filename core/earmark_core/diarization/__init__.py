"""Speaker diarization and multi-speaker detection."""
