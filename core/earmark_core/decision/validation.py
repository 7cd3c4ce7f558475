"""Consistency checks on a trained subsystem."""

from dataclasses import astuple

import numpy as np

from earmark_core.decision.recognizer import Recognizer
from earmark_core.decision.subsystems import Subsystem
from earmark_core.decision.trials import OUT_OF_SET


def validate_subsystem(subsystem: Subsystem) -> None:
    """Check that the trials of a subsystem agree with its models, and that it can be calibrated.

    Parameters
    ----------
    subsystem : Subsystem
        As `train_subsystem` returns it, with the models of exactly the speakers that it was trained on.

    Raises
    ------
    ValueError
        If a shape or a column index is inconsistent, or the calibration fails or is not finite.
    """
    trials = subsystem.trials
    n_trials = len(trials.scores)
    n_pseudo_impostors = len(subsystem.pseudo_impostors)
    n_speakers = len(subsystem.model.speakers)
    n_columns = n_pseudo_impostors + n_speakers

    expected_shapes = {
        "scores": (n_trials, n_columns),
        "sources": (n_pseudo_impostors,),
        **dict.fromkeys(("truth", "seconds", "snr_db", "labelled"), (n_trials,)),
    }
    for name, expected_shape in expected_shapes.items():
        if (shape := getattr(trials, name).shape) != expected_shape:
            raise ValueError(
                f"trials.{name} has shape {shape}, expected {expected_shape} for "
                f"n_trials={n_trials}, n_pseudo_impostors={n_pseudo_impostors}, n_speakers={n_speakers}"
            )
    for name, min_column in (("sources", n_pseudo_impostors), ("truth", OUT_OF_SET)):
        if len(invalid_columns := np.setdiff1d(getattr(trials, name), np.arange(min_column, n_columns))):
            raise ValueError(f"trials.{name} must be in [{min_column}, {n_columns}), got {invalid_columns.tolist()}")

    try:
        calibration = Recognizer([subsystem], np.ones(1)).calibration
    except (IndexError, ValueError) as error:
        raise ValueError(f"calibration failed on n_trials={n_trials}: {error}") from error
    parts = (calibration.impostor_shift, calibration.impostor_tail, calibration.d_prime)
    if not all(np.isfinite(parameter).all() for part in parts for parameter in astuple(part)):
        raise ValueError(f"calibration parameters must be finite, got {calibration}")
