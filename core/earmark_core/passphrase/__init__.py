"""Text-dependent verification of the speaker and of the phrase."""
