import numpy as np
import pytest

from earmark_core.classifiers.base import EnrollmentFeatures
from earmark_core.decision.training_data import Probe, SpeakerTrainingData


@pytest.fixture(scope="module")
def synthetic_speakers():
    """The mean embeddings of 24 speakers, of shape (24, 64), and each speaker's training data of four clips."""
    rng = np.random.default_rng(0)
    means = rng.normal(size=(24, 64))
    clips_by_speaker = means[:, None, None] + 0.3 * rng.normal(size=(24, 4, 1, 64))
    training_data = []
    for clips in clips_by_speaker:
        probes = [Probe(clip_index, clip, 1.0 + clip_index, 25.0) for clip_index, clip in enumerate(clips)]
        training_data.append(SpeakerTrainingData(EnrollmentFeatures(list(clips), [[]] * 4), probes))
    return means, training_data
