"""Feature extraction: voice activity detection, framing, front ends, channel compensation and augmentation."""
