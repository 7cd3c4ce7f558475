"""One channel of decoded audio."""

from dataclasses import dataclass, field, replace

import soxr

from earmark.audio.sample_rate import FULL_EVIDENCE_SECONDS, is_sample_rate_suspect, validate_sample_rate
from earmark.base.errors import ApiError, ErrorCode
from earmark_core.arrays import Floats
from earmark_core.features.utterance import MIN_SPEECH_SECONDS, RATE_HZ, SourceDefects, Utterance
from earmark_core.features.vad import detect_voice_activity

WIDEBAND_RATE_HZ = 16000


@dataclass(eq=False)
class Waveform:
    """Float32 samples at 8 kHz or, where the source has more bandwidth, 16 kHz."""

    samples: Floats
    rate_hz: int
    clipping: float = 0.0  # fraction of the source's samples that were clipped
    lost_fraction: float = 0.0  # of the source's samples; the gaps are concealed
    source_rate_hz: int | None = None  # as declared, if the samples were decoded
    _utterance: Utterance | None = field(default=None, init=False, repr=False)

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate_hz

    def to_telephone_rate(self) -> Floats:
        """Return the samples at `RATE_HZ`. They are not copied if they are already at that rate."""
        return self.samples if self.rate_hz == RATE_HZ else soxr.resample(self.samples, self.rate_hz, RATE_HZ)

    def get_utterance(self) -> Utterance:
        """Return the audio at `RATE_HZ` with its voice activity mask, which may be all false. The result is cached."""
        if self._utterance is None:
            utterance = detect_voice_activity(self.to_telephone_rate())
            defects = SourceDefects(self.clipping, self.lost_fraction, is_sample_rate_suspect(utterance))
            self._utterance = replace(utterance, defects=defects)
        return self._utterance


def require_natural_speed(waveform: Waveform) -> None:
    """Raise `misdeclared_audio` if the sample rate is clearly wrong."""
    utterance = waveform.get_utterance()
    if utterance.defects.is_sample_rate_suspect or utterance.seconds < FULL_EVIDENCE_SECONDS:
        validate_sample_rate(utterance, waveform.source_rate_hz or waveform.rate_hz)


def require_speech(waveform: Waveform) -> Utterance:
    require_natural_speed(waveform)
    utterance = waveform.get_utterance()
    if utterance.seconds < MIN_SPEECH_SECONDS:
        raise ApiError(
            ErrorCode.INSUFFICIENT_SPEECH,
            f"Found {utterance.seconds:.2f} s of speech in {waveform.seconds:.2f} s of audio; silence, noise and "
            f"tones do not count. Send at least one whole word ({MIN_SPEECH_SECONDS} s), and preferably a few seconds.",
        )
    return utterance
