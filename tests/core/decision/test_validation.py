from dataclasses import replace

import numpy as np
import pytest

from earmark_core.classifiers.cosine import AdaptedCosine
from earmark_core.decision.subsystems import PseudoImpostor, SubsystemConfig, train_subsystem
from earmark_core.decision.validation import validate_subsystem
from earmark_core.features.mfcc import Mfcc


@pytest.fixture(scope="module")
def subsystem(synthetic_speakers):
    """Three speakers and two pseudo-impostors, whose sources are not in the planned order."""
    _, training_data = synthetic_speakers
    pseudo_impostors = [PseudoImpostor(2, training_data[3]), PseudoImpostor(0, training_data[4])]
    return train_subsystem(SubsystemConfig(Mfcc(), AdaptedCosine()), training_data[:3], pseudo_impostors)


def test_trained_subsystem_is_valid_and_records_the_given_sources(subsystem):
    validate_subsystem(subsystem)
    assert subsystem.trials.sources.tolist() == [4, 2]


@pytest.mark.parametrize(
    ("field_name", "corrupt_array", "message"),
    [
        ("scores", lambda scores: scores[:, 1:], r"trials.scores has shape \(\d+, 4\)"),
        ("sources", lambda sources: np.r_[sources, 3], r"trials.sources has shape \(3,\), expected \(2,\)"),
        ("seconds", lambda seconds: seconds[1:], "trials.seconds has shape"),
        ("sources", lambda sources: sources - 1, r"trials.sources must be in \[2, 5\), got \[1\]"),
        ("truth", lambda columns: columns + 1, r"trials.truth must be in \[-1, 5\), got \[5\]"),
        ("snr_db", lambda snr_db: snr_db * np.nan, "calibration"),
    ],
)
def test_inconsistent_trials_are_rejected(subsystem, field_name, corrupt_array, message):
    trials = replace(subsystem.trials, **{field_name: corrupt_array(getattr(subsystem.trials, field_name))})
    with pytest.raises(ValueError, match=message):
        validate_subsystem(replace(subsystem, trials=trials))


def test_missing_speaker_model_is_rejected(subsystem):
    model = replace(subsystem.model, speakers=subsystem.model.speakers[1:])
    with pytest.raises(ValueError, match="n_speakers=2"):
        validate_subsystem(replace(subsystem, model=model))
