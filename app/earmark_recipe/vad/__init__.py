"""Training of the voice activity detector's network. See docs/speech-detection.md."""
