import numpy as np
import pytest

from earmark_core.features.utterance import VAD_FRAME_SAMPLES, Utterance


def make_utterance(rng, is_speech, snr_db):
    samples = rng.normal(size=len(is_speech) * VAD_FRAME_SAMPLES).astype(np.float32)
    return Utterance(samples, np.array(is_speech), snr_db)


def test_concatenate_joins_samples_and_labels_and_keeps_first_snr(rng):
    first = make_utterance(rng, [True, False], snr_db=30.0)
    second = make_utterance(rng, [False, True, True], snr_db=10.0)
    joined = Utterance.concatenate([first, second])
    np.testing.assert_array_equal(joined.samples, np.r_[first.samples, second.samples], strict=True)
    assert joined.is_speech.tolist() == [True, False, False, True, True]
    assert joined.seconds == 0.03
    assert joined.snr_db == 30.0


def test_concatenate_rejects_empty_sequence():
    with pytest.raises(ValueError, match="utterances must not be empty"):
        Utterance.concatenate([])
