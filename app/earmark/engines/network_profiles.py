"""What training and calibration assume about each kind of network. All values are measured.

`neural` was measured on CAM++, and `builtin` on the shipped weights. docs/engines.md has the method.
"""

from dataclasses import dataclass

from earmark_core.decision.similar_impostors import SimilarImpostorModel


@dataclass(frozen=True)
class NetworkProfile:
    """See `SubsystemConfig` for the fields."""

    same_source_z_score: float
    extra_speeds: tuple[float, ...]
    similar_impostors: SimilarImpostorModel


NETWORK_PROFILES = {
    "neural": NetworkProfile(
        same_source_z_score=1.4,
        extra_speeds=(0.93, 1.07),
        similar_impostors=SimilarImpostorModel(
            threshold=0.56,
            std=0.12,
            reference_consistency=0.7,
            small_group_consistency=0.02,
            consistency_slope=0.85,
            single_clip_offset=0.07,
            duration_gain=0.076,
            snr_gain=0.09,
            min_typicality=0.132,
            small_cohort_penalty=0.09,
            typicality_slope=2.7,
            neighbor_factor=1.33,
            single_speaker_offset=0.03,
        ),
    ),
    "builtin": NetworkProfile(
        same_source_z_score=0.25,  # it is trained to treat a speed-perturbed voice as a different speaker
        extra_speeds=(),
        similar_impostors=SimilarImpostorModel(
            threshold=0.555,
            std=0.12,
            reference_consistency=0.6,
            small_group_consistency=0.22,
            consistency_slope=1.48,
            single_clip_offset=0.0,
            duration_gain=0.078,
            snr_gain=0.08,
            min_typicality=0.064,
            small_cohort_penalty=0.0,
            typicality_slope=0.88,
            neighbor_factor=0.9,
        ),
    ),
}
