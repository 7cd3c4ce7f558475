"""Search for any segment of an utterance in stored fingerprints."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from scipy import fft, ndimage

from earmark_core.arrays import Bools, Floats
from earmark_core.features.utterance import VAD_FRAME_SAMPLES, Utterance
from earmark_core.fingerprints.fingerprint import HOP_SAMPLES, N_BINS, Fingerprint, compute_fingerprint

SEGMENT_FRAMES = 256  # 4 s. Segments are searched separately, so that live speech does not dilute a partial replay
FFT_FRAMES = 1024
OFFSETS = 2  # searched within one hop
# Short speech has few cells, so its score cannot spare the loss from misalignment.
SHORT_UTTERANCE_OFFSETS, MAX_SHORT_SECONDS = 4, 2.0
MAX_EXHAUSTIVE_FRAMES = 18_750  # 5 minutes of references
COARSE_BINS = 32  # a divisor of `N_BINS`
COARSE_FFT_FRAMES = 4096
CANDIDATES_PER_BLOCK = 32  # of each segment's alignments
MIN_CANDIDATE_SCORE = 5.0  # of an upper bound on the score; lower candidates are dropped
PEAK_WIDTH_FRAMES = 9
SMOOTHING_FRAMES = 25  # 0.4 s
SMOOTHING_PRIOR_CELLS = 200
MIN_SMOOTHED_SCORE = 2.5
MIN_INTERVAL_SCORE = 4.5  # lower than `MATCH_THRESHOLD`, because the alignment is already known
PRIOR_CELLS = 50  # shrinks the score of alignments with few overlapping cells
MATCH_THRESHOLD = 7.5  # an hour of unrelated fingerprints scores up to about 6
THRESHOLD_SECONDS = 30.0  # the longest net speech duration at which `MATCH_THRESHOLD` applies
PASSPHRASE_THRESHOLD = 8.5  # repetitions in a steady voice share some fine structure, and score over 7
THRESHOLD_REPETITIONS = 10  # the most stored repetitions at which `PASSPHRASE_THRESHOLD` applies
UNRELATED_SCORE_VARIANCE = 1.3  # of the Gaussian that fits the upper tail of unrelated audio's scores


def compute_match_threshold(speech_seconds: float, n_stored_repetitions: int = 0) -> float:
    """Return the lowest score of a replay. It rises with the number of alignments, so that false alarms do not.

    Parameters
    ----------
    speech_seconds : float
        Net speech duration of the searched call.
    n_stored_repetitions : int
        How many references have the same words as the call; 0 for free speech.
    """
    base_threshold = PASSPHRASE_THRESHOLD if n_stored_repetitions else MATCH_THRESHOLD
    search_ratio = max(1, speech_seconds / THRESHOLD_SECONDS, n_stored_repetitions / THRESHOLD_REPETITIONS)
    return math.sqrt(base_threshold**2 + 2 * UNRELATED_SCORE_VARIANCE * math.log(search_ratio))


def compute_match_score(utterance: Utterance, references: Iterable[Fingerprint]) -> float:
    """Score the best alignment of any segment of `utterance` with any reference.

    References are searched exhaustively while they total at most `MAX_EXHAUSTIVE_FRAMES`. In the others, a search on
    `COARSE_BINS` sums of bins selects the alignments to score.

    Parameters
    ----------
    utterance : Utterance
    references : iterable of ndarray of shape (n_frames, N_BINS)
        Stored fingerprints.

    Returns
    -------
    float
        Matching minus mismatching cells, in standard deviations of that difference for unrelated audio. It is 0
        if there is nothing to compare. See `MATCH_THRESHOLD`.
    """
    segments = _split_into_segments(utterance)
    best_score, frame_count = 0.0, 0
    for reference in references if segments else ():
        frame_count += len(reference)
        if frame_count <= MAX_EXHAUSTIVE_FRAMES:
            scores = [float(block_scores.max()) for _, _, block_scores in _score_alignments(segments, [reference])]
        else:
            scores = list(_score_candidates(segments, reference))
        best_score = max([best_score, *scores])
    return best_score


def find_repeated_frames(
    utterance: Utterance, references: Iterable[Fingerprint], threshold: float = MATCH_THRESHOLD
) -> Bools:
    """Locate the speech of `utterance` that also occurs in a reference.

    Parameters
    ----------
    utterance : Utterance
    references : iterable of ndarray of shape (n_frames, N_BINS)
    threshold : float
        The lowest `compute_match_score` of an alignment that counts as a repetition.

    Returns
    -------
    is_repeated : ndarray of shape (n_vad_frames,)
        False for every non-speech frame.
    """
    segments = _split_into_segments(utterance)
    is_repeated = np.zeros_like(utterance.is_speech)
    for reference, block_start, scores in _score_alignments(segments, references):
        # The alignments next to a strong one also exceed the threshold.
        is_peak = (scores >= threshold) & (scores == ndimage.maximum_filter1d(scores, PEAK_WIDTH_FRAMES, axis=0))
        for position, segment_index in np.argwhere(is_peak).tolist():
            segment = segments[segment_index]
            lag = block_start + position - segment.start
            for start, stop in _locate_repetitions(segment, reference, lag):
                is_repeated[start * HOP_SAMPLES // VAD_FRAME_SAMPLES : stop * HOP_SAMPLES // VAD_FRAME_SAMPLES] = True
    return is_repeated & utterance.is_speech


@dataclass(frozen=True, eq=False)
class _Segment:
    """Frames `start` to `stop` of the fingerprint `query`."""

    query: Fingerprint
    start: int
    stop: int


def _split_into_segments(utterance: Utterance) -> list[_Segment]:
    # A replay can start at any offset within a frame.
    n_offsets = SHORT_UTTERANCE_OFFSETS if utterance.seconds <= MAX_SHORT_SECONDS else OFFSETS
    queries = [compute_fingerprint(utterance, offset) for offset in range(0, HOP_SAMPLES, HOP_SAMPLES // n_offsets)]
    return [
        _Segment(query, int(frames[0]), int(frames[-1]) + 1)
        for query in queries
        for frames in np.array_split(np.arange(len(query)), -(-len(query) // SEGMENT_FRAMES))
        if query[frames].any()
    ]


def _score_alignments(
    segments: Sequence[_Segment], references: Iterable[Fingerprint]
) -> Iterator[tuple[Fingerprint, int, Floats]]:
    """Yield `(reference, block_start, scores)`, where `scores[i, j]` starts segment j at frame `block_start + i`."""
    if not segments:
        return
    # Shape (n_frequencies, N_BINS + 1, n_segments).
    query_spectra = np.stack(
        [_compute_temporal_fft(segment.query[segment.start : segment.stop]).conj() for segment in segments], axis=2
    )
    step = FFT_FRAMES - SEGMENT_FRAMES
    for signs in references:
        padded = np.pad(signs, ((SEGMENT_FRAMES, 0), (0, 0)))
        for start in range(0, len(padded), step):  # correlation by overlap-save
            if not (block := padded[start : start + FFT_FRAMES]).any():
                continue
            reference_spectrum = _compute_temporal_fft(block)
            correlation = fft.irfft((reference_spectrum[:, None, :-1] @ query_spectra[:, :-1])[:, 0], axis=0)[:step]
            n_cells = fft.irfft(reference_spectrum[:, -1:] * query_spectra[:, -1], axis=0)[:step]
            yield signs, start - SEGMENT_FRAMES, correlation / np.sqrt(n_cells + PRIOR_CELLS)


def _score_candidates(segments: Sequence[_Segment], reference: Fingerprint) -> Iterator[float]:
    """Yield the scores of the alignments with the highest coarse correlation."""
    queries = [segment.query[segment.start : segment.stop] for segment in segments]
    step = COARSE_FFT_FRAMES - SEGMENT_FRAMES
    query_spectra = [_compute_coarse_fft(query).conj() for query in queries]
    for start in range(-SEGMENT_FRAMES, len(reference), step):  # correlation by overlap-save
        block = _slice_with_padding(reference, start, COARSE_FFT_FRAMES)
        block_spectrum = _compute_coarse_fft(block)
        for query, query_spectrum in zip(queries, query_spectra, strict=True):
            correlation = fft.irfft((block_spectrum * query_spectrum).sum(axis=0))[:step]
            for position in np.argpartition(correlation, -CANDIDATES_PER_BLOCK)[-CANDIDATES_PER_BLOCK:]:
                window = block[position : position + len(query)]
                products = window * query
                agreement = 2 * np.count_nonzero(products > 0) - np.count_nonzero(products)
                if agreement > MIN_CANDIDATE_SCORE * np.sqrt(np.count_nonzero(products) + PRIOR_CELLS):
                    n_cells = np.sqrt(np.count_nonzero(window, axis=1) * np.count_nonzero(query, axis=1)).sum()
                    yield agreement / np.sqrt(n_cells + PRIOR_CELLS)


def _slice_with_padding(signs: Fingerprint, start: int, n_frames: int) -> Fingerprint:
    block, offset = signs[max(start, 0) : start + n_frames], max(-start, 0)
    return block if len(block) == n_frames else np.pad(block, ((offset, n_frames - offset - len(block)), (0, 0)))


def _compute_coarse_fft(signs: Fingerprint) -> Floats:
    """Sum the bins that are `COARSE_BINS` apart, and compute the FFT over time of each sum.

    Every bin contributes, because narrowband noise could mask any subset of the bins and so hide a replay.
    """
    sums = reduce(np.add, np.hsplit(signs, N_BINS // COARSE_BINS))
    return fft.rfft(np.ascontiguousarray(sums.T, np.float32), COARSE_FFT_FRAMES)


def _locate_repetitions(segment: _Segment, reference: Fingerprint, lag: int) -> Iterator[tuple[int, int]]:
    """Yield the intervals of query frames, in and around `segment`, that equal `reference` at `lag` frames later.

    In such an interval the smoothed agreement per cell exceeds half of its peak, which places the edges without bias.
    """
    first = max(segment.start - SEGMENT_FRAMES // 2, 0, -lag)
    last = min(segment.stop + SEGMENT_FRAMES // 2, len(segment.query), len(reference) - lag)
    query = segment.query[first:last]
    agreements = (query * reference[first + lag : last + lag]).sum(axis=1)
    cell_counts = np.count_nonzero(query, axis=1)
    agreement_sums, cell_sums = ndimage.correlate1d(
        np.array([agreements, cell_counts]), np.ones(SMOOTHING_FRAMES), mode="constant"
    )
    peak_agreement = (agreement_sums / (cell_sums + SMOOTHING_PRIOR_CELLS)).max()
    is_agreeing = agreement_sums > np.maximum(peak_agreement / 2 * cell_sums, MIN_SMOOTHED_SCORE * np.sqrt(cell_sums))
    for (frames,) in ndimage.find_objects(ndimage.label(is_agreeing)[0]):
        if agreements[frames].sum() >= MIN_INTERVAL_SCORE * np.sqrt(cell_counts[frames].sum() + PRIOR_CELLS):
            yield first + frames.start, first + frames.stop


def _compute_temporal_fft(signs: Fingerprint) -> Floats:
    """Compute the FFT over time of each bin and, in the last column, of the square root of the nonzero cell count.

    The product of two such roots bounds the number of cells that two frames share, and is much cheaper than counting.
    """
    columns = np.column_stack([signs, np.sqrt(np.count_nonzero(signs, axis=1), dtype=np.float32)])
    return fft.rfft(columns, FFT_FRAMES, axis=0)
