"""Feature extraction and scoring without the service, for experiments."""

import zlib
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from earmark_core.arrays import Floats, Ints
from earmark_core.classifiers.base import EnrollmentFeatures, Scorer
from earmark_core.decision.training_data import N_AUGMENTED_COPIES
from earmark_core.features.augmentation import augment_utterance
from earmark_core.features.utterance import FeatureExtractor, Utterance
from tests.harness.corpus import load_utterances


@cache
def augment_clip(clip: Utterance, n_copies: int = N_AUGMENTED_COPIES) -> list[Utterance]:
    return augment_utterance(clip, n_copies, np.random.default_rng(zlib.crc32(clip.samples.data)))


def build_enrollments(
    speakers: Mapping[str, Sequence[Utterance]], extract: FeatureExtractor, *, augment: bool = True
) -> list[EnrollmentFeatures]:
    return [
        EnrollmentFeatures(
            [extract(clip) for clip in clips],
            [[extract(augmented_clip) for augmented_clip in augment_clip(clip)] if augment else [] for clip in clips],
        )
        for clips in speakers.values()
    ]


def score_probes(scorer: Scorer, extract: FeatureExtractor, names: Sequence[str], subset: str) -> tuple[Floats, Ints]:
    """Score the probes in `subset` of the speakers in `names`.

    Returns the `(n_probes, n_speakers)` scores and the target index of each probe.
    """
    trials = [
        (names.index(name), probe)
        for name, probes in load_utterances(subset).items()
        if name in names
        for probe in probes
    ]
    scores = np.array([scorer(extract(probe)) for _, probe in trials])
    return scores, np.array([target_index for target_index, _ in trials])
