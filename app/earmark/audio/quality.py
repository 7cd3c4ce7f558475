"""The named problems of audio quality, for results and for enrollment flags."""

from typing import Literal

from earmark_core.features.utterance import SourceDefects, Utterance

# Not a `type` statement, which would add a named schema to the OpenAPI document.
QualityProblem = Literal["little_speech", "noisy", "clipped", "packet_loss", "suspect_sample_rate"]

MIN_RELIABLE_SPEECH_SECONDS = 2.0
MIN_SNR_DB = 12.0
MAX_CLIPPED_FRACTION = 0.01
MAX_LOST_FRACTION = 0.02


def list_quality_problems(speech_seconds: float, snr_db: float, defects: SourceDefects) -> list[QualityProblem]:
    problems: dict[QualityProblem, bool] = {
        "little_speech": speech_seconds < MIN_RELIABLE_SPEECH_SECONDS,
        "noisy": speech_seconds > 0 and snr_db < MIN_SNR_DB,
        "clipped": defects.clipped_fraction > MAX_CLIPPED_FRACTION,
        "packet_loss": defects.lost_fraction > MAX_LOST_FRACTION,
        "suspect_sample_rate": defects.is_sample_rate_suspect,
    }
    return [problem for problem, is_present in problems.items() if is_present]


def find_quality_problems(utterance: Utterance) -> list[QualityProblem]:
    return list_quality_problems(utterance.seconds, utterance.snr_db, utterance.defects)
