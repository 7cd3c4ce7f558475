"""Detection of a second speaker in a recording that should contain one."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage, signal

from earmark_core.arrays import Bools, Floats, Frames, Ints
from earmark_core.diarization.clustering import select_vad_frames
from earmark_core.diarization.segmentation import Resegmenter
from earmark_core.features.utterance import VAD_FRAME_SAMPLES, VAD_FRAMES_PER_SECOND, FeatureExtractor, Utterance
from earmark_core.network.encoder import SpeakerEncoder
from earmark_core.network.first_pass import get_first_pass_encoder, pool_segments

SUSPECTED_THRESHOLD = 0.48  # a single speaker rarely reaches this score
PROBABLE_THRESHOLD = 0.7  # a single speaker almost never reaches this score
FIRST_PASS_THRESHOLD = 0.3  # about one single speaker in eight exceeds this first-pass score
SCREENING_THRESHOLD = 0.2  # below this first-pass score, the full score almost never reaches `SUSPECTED_THRESHOLD`
MAX_SCREENED_SECONDS = 60.0
TWO_PASS_THRESHOLD = 0.6  # the equivalent of `PROBABLE_THRESHOLD` for the mean of two networks' scores
MIN_RELIABLE_SECONDS = 4.5  # with less net speech, the score does not separate one speaker from two

MIN_SEGMENT_VAD_FRAMES = 70
MAX_SEGMENT_VAD_FRAMES = 170
ENERGY_SMOOTHING_VAD_FRAMES = 12
PAUSE_WEIGHT = 0.3  # in log energy per non-speech frame
MAX_PAUSE_VAD_FRAMES = 50
MIN_REPETITION_CORRELATION = 0.9

MIN_SPEAKER_SEGMENTS = 2
MAX_INTERVAL_SEGMENTS = 8
N_PRINCIPAL_AXES = 2
REFERENCE_SEGMENT_SECONDS = 1.2
VARIANCE_FLOOR = 0.15  # synthetic speech has little variance, so any partition of it would score high
MAX_PENALTY_SECONDS = 10.0  # a longer recording has more partitions to score high by chance

RESEGMENTATION_THRESHOLD = 0.12
MAX_RESEGMENTED_SEGMENTS = 10  # per speaker
RESEGMENTED_VAD_FRAMES = 150
MIN_SPEAKER_VAD_FRAMES = 120


def compute_multi_speaker_score(utterance: Utterance, embed: FeatureExtractor) -> float:
    """Compute the penalized Fisher ratio of the best two-way partition of the speech.

    The speech is split at its pauses, and each segment is embedded once. If the best partition of the segments is
    ambiguous, an excerpt is resegmented at frame resolution, and the two ratios are averaged. A true speaker change
    scores high both times, and a chance partition does not.

    Parameters
    ----------
    utterance : Utterance
    embed : FeatureExtractor
        Returns an embedding of shape (1, n_features) with unit L2 norm.

    Returns
    -------
    score : float
        Squared distance between the two means in segment variances, minus a penalty for short durations.
        About 0 for one speaker, and exactly 0 for less than `MIN_RELIABLE_SECONDS` of net speech.
    """
    if not (segments := _list_segments(utterance)):
        return 0.0
    score, is_first = _find_best_partition(*_embed_segments(utterance, segments, embed))
    if not RESEGMENTATION_THRESHOLD < score < 2 * PROBABLE_THRESHOLD:
        return score
    excerpt_indices = [np.flatnonzero(is_member)[:MAX_RESEGMENTED_SEGMENTS] for is_member in (is_first, ~is_first)]
    excerpt_frames = np.concatenate([segments[index] for index in np.sort(np.concatenate(excerpt_indices))])
    return (score + _compute_resegmented_score(select_vad_frames(utterance, excerpt_frames), embed)) / 2


def compute_screened_score(utterance: Utterance, embed: FeatureExtractor) -> float:
    """Return `compute_multi_speaker_score`, or 0 if the first-pass encoder of `embed` clearly finds one speaker."""
    encoder = get_first_pass_encoder(embed)
    is_screened = utterance.seconds <= MAX_SCREENED_SECONDS
    if encoder and is_screened and _compute_first_pass_score(utterance, encoder) < SCREENING_THRESHOLD:
        return 0.0
    return compute_multi_speaker_score(utterance, embed)


def detect_short_turns(utterance: Utterance, embed: FeatureExtractor) -> bool:
    """Return whether a second speaker is probable, at a fraction of the cost of `compute_multi_speaker_score`.

    If `embed` has a first-pass encoder, that encoder scores the segments first, and `embed` runs only if the score
    exceeds `FIRST_PASS_THRESHOLD`. The two networks' errors are nearly independent, so the mean of their scores
    replaces resegmentation.
    """
    if (encoder := get_first_pass_encoder(embed)) is None:
        return compute_multi_speaker_score(utterance, embed) >= PROBABLE_THRESHOLD
    if (first_pass_score := _compute_first_pass_score(utterance, encoder)) <= FIRST_PASS_THRESHOLD:
        return False
    score, _ = _find_best_partition(*_embed_segments(utterance, _list_segments(utterance), embed))
    return (first_pass_score + score) / 2 >= TWO_PASS_THRESHOLD


def _compute_first_pass_score(utterance: Utterance, encoder: SpeakerEncoder) -> float:
    if not (segments := _list_segments(utterance)):
        return 0.0
    return _find_best_partition(pool_segments(encoder, utterance, segments), _get_durations(segments))[0]


def _list_segments(utterance: Utterance) -> list[Ints]:
    """Return the VAD frames of each segment, or an empty list if there is too little speech for two speakers."""
    if utterance.seconds < MIN_RELIABLE_SECONDS:
        return []
    energies = np.square(utterance.samples, dtype=np.float64).reshape(-1, VAD_FRAME_SAMPLES).mean(axis=1)
    segments = _remove_repetitions(_split_at_pauses(np.flatnonzero(utterance.is_speech), energies), energies)
    return segments if len(segments) >= 2 * MIN_SPEAKER_SEGMENTS else []


def _find_best_partition(embeddings: Frames, durations_s: Floats) -> tuple[float, Bools]:
    """Return the highest penalized Fisher ratio, and the mask of one speaker's segments."""
    partitions = _propose_partitions(embeddings, durations_s)
    scores = _score_partitions(embeddings, durations_s, partitions)
    return float(scores.max()), partitions[scores.argmax()]


def _split_at_pauses(vad_frames: Ints, energies: Floats) -> list[Ints]:
    """Bisect `vad_frames` at the longest pause or the energy minimum, where a speaker change is most likely."""
    log_energies = np.log(ndimage.uniform_filter1d(energies, ENERGY_SMOOTHING_VAD_FRAMES).clip(1e-9))
    pauses = np.minimum(np.diff(vad_frames, prepend=vad_frames[0]) - 1, MAX_PAUSE_VAD_FRAMES)
    boundary_costs = log_energies[vad_frames] - PAUSE_WEIGHT * pauses
    segments, stack = [], [(0, len(vad_frames))]
    while stack:
        start, stop = stack.pop()
        if stop - start <= MAX_SEGMENT_VAD_FRAMES:
            segments.append(vad_frames[start:stop])
            continue
        first_boundary = start + MIN_SEGMENT_VAD_FRAMES
        boundary = first_boundary + int(boundary_costs[first_boundary : stop - MIN_SEGMENT_VAD_FRAMES].argmin())
        stack += [(boundary, stop), (start, boundary)]
    return segments


def _remove_repetitions(segments: Sequence[Ints], energies: Floats) -> list[Ints]:
    """Drop the segments of looped audio after its first period, because copies would understate the variance."""
    envelope = np.sqrt(energies)
    envelope -= envelope.mean()
    autocorrelation = signal.correlate(envelope, envelope, method="fft")[len(envelope) - 1 :]
    period = MIN_SEGMENT_VAD_FRAMES + int(autocorrelation[MIN_SEGMENT_VAD_FRAMES:].argmax())

    def is_repetition(segment: Ints) -> bool:
        vad_frames = segment[segment >= period]
        if 2 * len(vad_frames) < len(segment):
            return False
        current, previous = (values - values.mean() for values in (envelope[vad_frames], envelope[vad_frames - period]))
        norm_product = np.linalg.norm(current) * np.linalg.norm(previous)
        return bool(current @ previous > MIN_REPETITION_CORRELATION * norm_product)

    return [segment for segment in segments if not is_repetition(segment)]


def _embed_segments(utterance: Utterance, segments: Sequence[Ints], embed: FeatureExtractor) -> tuple[Frames, Floats]:
    """Return the embeddings, of shape (n_segments, n_features), and the segments' net speech in seconds."""
    embeddings = np.concatenate([embed(select_vad_frames(utterance, segment)) for segment in segments])
    return embeddings, _get_durations(segments)


def _get_durations(segments: Sequence[Ints]) -> Floats:
    return np.array([len(segment) for segment in segments]) / VAD_FRAMES_PER_SECOND


def _propose_partitions(embeddings: Frames, durations_s: Floats) -> Bools:
    """Return masks of shape (n_partitions, n_segments): splits in time and on the principal axes, and intervals."""
    n_segments, scale = len(embeddings), np.sqrt(durations_s)[:, None]
    projections = np.linalg.svd((embeddings - embeddings.mean(axis=0)) * scale, full_matrices=False)[0] / scale
    indices = np.arange(n_segments)
    orderings = [indices, *projections.T[:N_PRINCIPAL_AXES].argsort().argsort()]
    sizes = range(MIN_SPEAKER_SEGMENTS, n_segments - MIN_SPEAKER_SEGMENTS + 1)
    splits = [ranks < size for ranks in orderings for size in sizes]
    intervals = [
        (start <= indices) & (indices < start + size)
        for size in sizes
        if size <= MAX_INTERVAL_SEGMENTS
        for start in range(1, n_segments - size)
    ]
    return np.array(splits + intervals)


def _score_partitions(embeddings: Frames, durations_s: Floats, partitions: Bools) -> Floats:
    """Return the penalized Fisher ratio of each partition. An embedding's variance is inverse to its duration."""
    centered = embeddings - np.average(embeddings, axis=0, weights=durations_s)
    speaker_seconds = np.array([partitions @ durations_s, ~partitions @ durations_s])
    inverse_seconds = (1 / speaker_seconds).sum(axis=0)
    between_scatter = np.square((partitions * durations_s) @ centered).sum(axis=1) * inverse_seconds
    total_scatter = durations_s @ np.square(centered).sum(axis=1)
    one_second_variance = (total_scatter - between_scatter) / (len(embeddings) - 2)
    unbiased_distances = (between_scatter - one_second_variance) * inverse_seconds
    fisher_ratios = unbiased_distances / np.maximum(one_second_variance / REFERENCE_SEGMENT_SECONDS, VARIANCE_FLOOR)
    # The maximum over many partitions is biased upward, most of all where one side is short.
    return fisher_ratios - (1 / np.minimum(speaker_seconds, MAX_PENALTY_SECONDS)).sum(axis=0)


def _compute_resegmented_score(utterance: Utterance, embed: FeatureExtractor) -> float:
    vad_frames = np.flatnonzero(utterance.is_speech)
    resegmenter = Resegmenter(utterance, vad_frames, embed)
    labels = resegmenter.refine_labels(resegmenter.cluster_windows(2))
    frames_by_speaker = vad_frames[labels == 0], vad_frames[labels == 1]
    if (min_frame_count := min(map(len, frames_by_speaker))) < MIN_SPEAKER_VAD_FRAMES:
        return 0.0
    segment_length = min(RESEGMENTED_VAD_FRAMES, min_frame_count / MIN_SPEAKER_SEGMENTS)
    first_segments, second_segments = (
        np.array_split(speaker_frames, round(len(speaker_frames) / segment_length))
        for speaker_frames in frames_by_speaker
    )
    embeddings, durations_s = _embed_segments(utterance, first_segments + second_segments, embed)
    is_first = np.arange(len(embeddings)) < len(first_segments)
    return float(_score_partitions(embeddings, durations_s, is_first[None])[0])
