"""Synthetic example voices, for the demo and for calibrating the quantizer."""

from pathlib import Path

VOICES_DIRECTORY = Path(__file__).parent
