"""Alignment of a track's decoded audio with its container's timestamps."""

MIN_GAP_SECONDS = 0.1  # timestamps have jitter, and codecs have delay
MAX_OVERLAP_SECONDS = 1.0


class Timeline:
    """Finds the gaps of one track, such as a late start or a muted microphone, which a player fills with silence.

    A timestamp is a discontinuity, with no gap, if it jumps back or would exceed `max_silence_seconds` in total.
    """

    def __init__(self, max_silence_seconds: float) -> None:
        self._remaining_silence_seconds = max_silence_seconds
        self._offset_seconds = 0.0

    def measure_gap(self, start_seconds: float | None, decoded_seconds: float) -> float:
        """Return the seconds of silence before a packet at `start_seconds` that follows `decoded_seconds` of audio."""
        if start_seconds is None:
            return 0.0
        gap_seconds = start_seconds - self._offset_seconds - decoded_seconds
        if not -MAX_OVERLAP_SECONDS <= gap_seconds <= self._remaining_silence_seconds:
            self._offset_seconds += gap_seconds
        elif gap_seconds >= MIN_GAP_SECONDS:
            self._remaining_silence_seconds -= gap_seconds
            return gap_seconds
        return 0.0
