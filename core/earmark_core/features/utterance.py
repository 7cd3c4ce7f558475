"""The input of every engine: telephone-rate samples with voice activity labels."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np

from earmark_core.arrays import Bools, Floats, Frames

RATE_HZ = 8000
VAD_FRAME_SAMPLES = 80  # 10 ms; one entry of `Utterance.is_speech`
VAD_FRAMES_PER_SECOND = RATE_HZ // VAD_FRAME_SAMPLES
MIN_SPEECH_SECONDS = 0.25  # one short word


@dataclass(frozen=True)
class SourceDefects:
    """Defects of a recording that are measured before its level is normalized and its gaps are concealed.

    Parameters
    ----------
    clipped_fraction : float
        Fraction of the samples that were clipped.
    lost_fraction : float
        Fraction of the samples that were in lost packets.
    is_sample_rate_suspect : bool
        Whether the speech may be at the wrong speed.
    """

    clipped_fraction: float = 0.0
    lost_fraction: float = 0.0
    is_sample_rate_suspect: bool = False


@dataclass(frozen=True, eq=False)
class Utterance:
    """A waveform and its voice activity labels.

    Parameters
    ----------
    samples : ndarray of shape (n_vad_frames * VAD_FRAME_SAMPLES,)
        float32 samples at `RATE_HZ`, without DC offset and with the speech level normalized.
    is_speech : ndarray of shape (n_vad_frames,)
        Voice activity label of each 10 ms frame.
    snr_db : float
        Estimated signal-to-noise ratio in dB.
    defects : SourceDefects
        Of the whole recording that the samples come from.
    """

    samples: Floats
    is_speech: Bools
    snr_db: float
    defects: SourceDefects = field(default_factory=SourceDefects)
    # Several groups and checks process the same utterance, so derived values are cached.
    _value_cache: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)
    _prefix_cache: dict[int, Utterance] = field(default_factory=dict, init=False, repr=False)
    _split_cache: dict[int, list[Utterance]] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def concatenate(cls, utterances: Sequence[Utterance]) -> Self:
        """Join the samples and voice activity labels of `utterances`, in order.

        Parameters
        ----------
        utterances : sequence of Utterance
            At least one. The result has the `snr_db` and `defects` of the first.
        """
        if not utterances:
            raise ValueError("utterances must not be empty")
        return cls(
            samples=np.concatenate([utterance.samples for utterance in utterances]),
            is_speech=np.concatenate([utterance.is_speech for utterance in utterances]),
            snr_db=utterances[0].snr_db,
            defects=utterances[0].defects,
        )

    @property
    def seconds(self) -> float:
        """Net speech duration in seconds, excluding non-speech frames."""
        return int(self.is_speech.sum()) / VAD_FRAMES_PER_SECOND

    def truncate_speech(self, seconds: float) -> Utterance:
        """Return the segment that contains the first `seconds` of net speech, or `self` if it has no more.

        Parameters
        ----------
        seconds : float
            Maximum net speech duration in seconds.
        """
        n_vad_frames = round(min(seconds, self.seconds) * VAD_FRAMES_PER_SECOND)
        if n_vad_frames == self.is_speech.sum():
            return self
        return self._prefix_cache.setdefault(n_vad_frames, self.slice_speech(0, n_vad_frames))

    def get_features(self, extractor: Callable[[Utterance], Frames]) -> Frames:
        """Return `extractor(self)`, computed once per extractor.

        Parameters
        ----------
        extractor : callable
            Feature extractor. It is the cache key, so it must be hashable.

        Returns
        -------
        ndarray of shape (n_frames, n_features)
            The cached array, which the caller must not modify.
        """
        return self.get_cached_value(extractor, lambda: extractor(self))

    def get_cached_value[T](self, key: Hashable, compute_value: Callable[[], T]) -> T:
        """Return `compute_value()`, computed once per `key` for this utterance."""
        if key not in self._value_cache:
            self._value_cache[key] = compute_value()
        return self._value_cache[key]

    def split_evenly(self, n_parts: int) -> list[Utterance]:
        """Split into consecutive segments of equal net speech duration. The segments are cached.

        Parameters
        ----------
        n_parts : int
            Number of segments, at most the number of speech frames.
        """
        if n_parts not in self._split_cache:
            boundaries = np.linspace(0, self.is_speech.sum(), n_parts + 1).astype(int)
            self._split_cache[n_parts] = [self.slice_speech(start, stop) for start, stop in pairwise(boundaries)]
        return list(self._split_cache[n_parts])

    def slice_speech(self, start: int, stop: int) -> Utterance:
        """Return the segment that spans speech frames `start` to `stop`, including the pauses between them."""
        vad_frames = np.flatnonzero(self.is_speech)[start:stop]
        start_frame, end_frame = vad_frames[0], vad_frames[-1] + 1
        return replace(
            self,
            samples=self.samples[start_frame * VAD_FRAME_SAMPLES : end_frame * VAD_FRAME_SAMPLES],
            is_speech=self.is_speech[start_frame:end_frame],
        )


# A front end returns shape (n_frames, n_features); an embedding extractor returns one row of unit L2 norm.
type FeatureExtractor = Callable[[Utterance], Frames]
