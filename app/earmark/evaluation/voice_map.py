"""A two-dimensional projection of a group's speaker templates."""

import numpy as np

from earmark.recognition.cache import get_current_snapshot
from earmark.schemas.evaluation import MappedVoice, VoiceMap
from earmark.state.app_state import AppState
from earmark_core.arrays import Floats
from earmark_core.decision.training_data import subsample_evenly


def build_voice_map(state: AppState, group_name: str, limit: int) -> VoiceMap:
    snapshot = get_current_snapshot(state, group_name)[1]
    speaker_models = snapshot.subsystems[snapshot.training_config.network].model.speakers
    names = sorted(snapshot.names)
    sampled_names = subsample_evenly(names, limit)
    templates = np.array([speaker_models[snapshot.speaker_indices[name]]["template"] for name in sampled_names], float)
    points, explained_variance_ratio = project_to_2d(templates)
    voices = [MappedVoice(speaker=name, x=x, y=y) for name, (x, y) in zip(sampled_names, points.round(3), strict=True)]
    return VoiceMap(speakers=len(names), variance_shown=round(explained_variance_ratio, 3), voices=voices)


def project_to_2d(vectors: Floats) -> tuple[Floats, float]:
    """Return the first two principal components, scaled jointly into [-1, 1], and their explained variance ratio.

    `vectors` has shape (n_speakers, n_dimensions), and the components have shape (n_speakers, 2).
    """
    centered = vectors - vectors.mean(axis=0)
    if not centered.any():
        return np.zeros((len(vectors), 2)), 1.0
    points = centered @ np.linalg.svd(centered, full_matrices=False).Vh[:2].T
    # The sign of a principal axis is arbitrary, so choose it to make the most extreme coordinate positive.
    extreme_coordinates = points[np.abs(points).argmax(axis=0), [0, 1]]
    axis_scales = np.copysign(1 / np.abs(extreme_coordinates).max(), extreme_coordinates)
    return points * axis_scales, float(np.sum(points**2) / np.sum(centered**2))
