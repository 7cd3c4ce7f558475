import numpy as np
import pytest

from earmark.audio.decode import decode_audio
from earmark.audio.voices import VOICES_DIRECTORY
from earmark_core.decision.training_data import FeatureConfig, build_training_data


@pytest.fixture(scope="module")
def clips():
    return [decode_audio(path.read_bytes()).get_utterance() for path in sorted(VOICES_DIRECTORY.glob("enrol/*alto/*"))]


def extract_length(utterance):
    return np.array([[len(utterance.samples)]])


@pytest.mark.parametrize(
    ("n_clips", "expected_speeds"), [(1, [[0.8, 1.25]]), (3, [[0.8], [1.25], [0.8]])], ids=["one clip", "three clips"]
)
def test_speed_copies_replace_the_last_copy_in_rotation(clips, n_clips, expected_speeds):
    (training_data,) = build_training_data(clips[:n_clips], [FeatureConfig(extract_length, (0.8, 1.25))])
    enrollment = training_data.enrollment
    speeds = [
        [round(clip.item() / copy.item(), 2) for copy in copies[2:]]
        for clip, copies in zip(enrollment.clips, enrollment.augmentations, strict=True)
    ]
    assert speeds == expected_speeds


def test_a_speaker_outside_the_sample_has_only_the_copies_that_a_classifier_uses(clips):
    configs = [FeatureConfig(extract_length), FeatureConfig(extract_length, is_augmented=False)]
    augmented, unaugmented = build_training_data(clips * 3, configs, with_probes=False)
    assert {len(copies) for copies in augmented.enrollment.augmentations} == {1}
    assert augmented.probes == unaugmented.probes == unaugmented.enrollment.augmented_clips == []
