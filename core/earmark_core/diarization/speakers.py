"""The result of diarization for one speaker."""

from dataclasses import dataclass

from earmark_core.features.utterance import Utterance

SAMPLE_SECONDS = 30.0

type Turn = tuple[float, float, int]  # (start_s, end_s, channel)


@dataclass(frozen=True, eq=False)
class Probe:
    """A turn, or a part of a long turn, that can be verified on its own.

    Attributes
    ----------
    turn : (start_s, end_s, channel)
    utterance : Utterance
    similarity : float
        Mean cosine similarity of its windows to the rest of its cluster.
    """

    turn: Turn
    utterance: Utterance
    similarity: float


@dataclass(frozen=True)
class DiarizedSpeaker:
    """One speaker in a recording.

    Attributes
    ----------
    turns : list of (start_s, end_s, channel)
        In chronological order.
    speech_seconds : float
        Total net speech duration.
    sample : Utterance
        The longest turns, concatenated for recognition: they contain the least speech of other speakers.
    probes : list of Probe
        The speech that is most likely to be another speaker's.
    window_distance : float
        See `Cluster`.
    """

    turns: list[Turn]
    speech_seconds: float
    sample: Utterance
    probes: list[Probe]
    window_distance: float
