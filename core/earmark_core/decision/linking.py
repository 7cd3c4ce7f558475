"""Search for one voice among many voiceprints, at a false match rate that holds for the whole search.

A pair's score is the Fisher transform of its cosine, corrected for duration. The upper tail of impostor scores is
Gaussian. Its position depends on the voice, the language and the line, so each voiceprint has an offset, estimated from
its nearest other voices in the gallery as in adaptive S-norm. A search of n voiceprints multiplies the p-value by n.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import special
from scipy.cluster.hierarchy import DisjointSet

from earmark_core.arrays import Bools, Floats, Ints

COHORT_SIZE = 10  # the nearest other voices, which estimate an offset
MAX_NEIGHBORS = 128  # the nearest voiceprints, among which those voices are sought
MAX_NORMALIZED_CANDIDATES = 16  # further candidates, which repeat the same voice, take the largest offset of these
MAX_OFFSET_DIFFERENCE = 0.1  # a candidate's offset counts as at most this far below the probe's
MAX_MATCHES = 1000
MIN_SECONDS, MAX_COSINE = 1.5, 0.9999
PROBES_PER_PRODUCT = 32
CORROBORATED_RATE_FACTOR = 2.5  # of the false link rate
VOICEPRINTS_PER_TAIL_FACTOR, MAX_TAIL_FACTOR = 10, 50


@dataclass(frozen=True)
class LinkModel:
    """The impostor scores of one network.

    Parameters
    ----------
    mean, std : float
        The Gaussian that fits the upper tail of scores in a population of similar voices.
    duration_gain : float
        A pair's score is raised by this times the mean of the reciprocal speech durations, in 1/s.
    duplicate_cosine : float
        Two neighbors with a larger cosine count as one voice in a cohort.
    prior_voices : float
        An offset that is estimated among n voices has the weight n / (n + prior_voices).
    min_similar_voices : float
        The number of similar voices that a gallery may hold without raising the offset, because they are few.
    """

    mean: float
    std: float
    duration_gain: float
    duplicate_cosine: float
    prior_voices: float
    min_similar_voices: float

    def transform_cosines(self, cosines: Floats, first_seconds: float, second_seconds: Floats) -> Floats:
        """Return the scores of pairs, given their cosines and the net speech of each side."""
        reciprocals = 1 / max(first_seconds, MIN_SECONDS) + 1 / np.maximum(second_seconds, MIN_SECONDS)
        return (
            np.arctanh(cosines.clip(-MAX_COSINE, MAX_COSINE), dtype=np.float64) + self.duration_gain * reciprocals / 2
        )

    def compute_p_values(self, scores: Floats, offsets: Floats | float, gallery_size: int) -> Floats:
        """Return the Bonferroni bound on the probability that a search has an impostor with each of `scores`."""
        z_scores = (scores - self.mean) / self.std
        adapted_p_values = gallery_size * special.ndtr(offsets / self.std - z_scores)
        return np.maximum(adapted_p_values, min(gallery_size, self.min_similar_voices) * special.ndtr(-z_scores))


@dataclass(frozen=True, eq=False)
class Voiceprints:
    """A gallery.

    Attributes
    ----------
    embeddings : ndarray of shape (n_voiceprints, n_dimensions)
        Unit vectors.
    seconds : ndarray of shape (n_voiceprints,)
        The net speech of each.
    """

    embeddings: Floats
    seconds: Floats

    @classmethod
    def concatenate(cls, parts: Sequence[Voiceprints]) -> Self:
        """Join at least one gallery, in order."""
        return cls(
            np.concatenate([part.embeddings for part in parts]), np.concatenate([part.seconds for part in parts])
        )

    def select_rows(self, indices: Ints) -> Voiceprints:
        """Return a copy with the voiceprints at `indices`."""
        return Voiceprints(self.embeddings[indices], self.seconds[indices])


@dataclass(frozen=True)
class Matches:
    """The result of a search, with the lowest p-value first. Each array has the shape (n_matches,).

    Attributes
    ----------
    indices : ndarray
        Rows of the gallery.
    cosines : ndarray
    p_values : ndarray
        The lowest false match rate at which the search returns each.
    """

    indices: Ints
    cosines: Floats
    p_values: Floats


def search_voiceprints(
    model: LinkModel,
    probe: Floats,
    probe_seconds: float,
    gallery: Voiceprints,
    false_match_rate: float,
    probe_index: int | None = None,
) -> Matches:
    """Find the voiceprints of the probe's voice, at most `MAX_MATCHES`. The cost is linear in the gallery's size.

    Parameters
    ----------
    model : LinkModel
    probe : ndarray of shape (n_dimensions,)
        A unit vector.
    probe_seconds : float
        The probe's net speech.
    gallery : Voiceprints
    false_match_rate : float
        The fraction of searches that may return another voice.
    probe_index : int, optional
        The probe's own row, if it is in `gallery`.
    """
    cosines = gallery.embeddings @ probe.astype(gallery.embeddings.dtype)
    return _select_matches(model, cosines, probe_seconds, gallery, false_match_rate, probe_index)


def find_links(
    model: LinkModel, gallery: Voiceprints, probe_indices: Ints, false_link_rate: float
) -> tuple[Ints, Bools]:
    """Search the gallery for each of its new voiceprints. The cost is proportional to n_probes * n_voiceprints.

    Most false links are isolated pairs of unusually similar voices. A link therefore needs either a very low p-value,
    or corroboration by a third account. The best match of each probe is searched for too, to find that account.

    Parameters
    ----------
    model : LinkModel
    gallery : Voiceprints
    probe_indices : ndarray of shape (n_probes,)
        The rows that have not been searched for yet.
    false_link_rate : float
        The fraction of voiceprints that may be linked to another voice.

    Returns
    -------
    links : ndarray of shape (n_links, 2)
        The row that was searched for, and the row of one of its matches.
    is_sufficient : ndarray of shape (n_links,)
        Whether the link holds without corroboration.
    """
    search_rate = CORROBORATED_RATE_FACTOR * false_link_rate
    results = _search_rows(model, gallery, probe_indices, search_rate)
    best_rows = {int(matches.indices[0]) for matches in results.values() if len(matches.indices)}
    results |= _search_rows(model, gallery, np.array(sorted(best_rows - results.keys()), int), search_rate)
    # A false link has two ends. A larger gallery reaches further into the tail, which is heavier than a Gaussian's.
    tail_factor = np.clip(len(gallery.seconds) / VOICEPRINTS_PER_TAIL_FACTOR, 1, MAX_TAIL_FACTOR)
    links = [(row, match_row) for row, matches in results.items() for match_row in matches.indices.tolist()]
    p_values = np.array([p_value for matches in results.values() for p_value in matches.p_values])
    return np.array(links, int).reshape(-1, 2), p_values <= false_link_rate / 2 / tail_factor


def _search_rows(model: LinkModel, gallery: Voiceprints, rows: Ints, false_match_rate: float) -> dict[int, Matches]:
    results = {}
    for start in range(0, len(rows), PROBES_PER_PRODUCT):
        batch = rows[start : start + PROBES_PER_PRODUCT]
        for row, cosines in zip(batch.tolist(), gallery.embeddings[batch] @ gallery.embeddings.T, strict=True):
            results[row] = _select_matches(model, cosines, gallery.seconds[row], gallery, false_match_rate, row)
    return results


def find_components[NodeT: Hashable](edges: Sequence[tuple[NodeT, NodeT]]) -> list[set[NodeT]]:
    """Return the connected components of the nodes in `edges`."""
    components = DisjointSet([node for edge in edges for node in edge])
    for edge in edges:
        components.merge(*edge)
    return components.subsets()


def _select_matches(
    model: LinkModel,
    cosines: Floats,
    probe_seconds: float,
    gallery: Voiceprints,
    false_match_rate: float,
    probe_index: int | None,
) -> Matches:
    gallery_size = len(cosines) - (probe_index is not None)
    indices = _find_neighbors(cosines, MAX_MATCHES, probe_index)
    scores = model.transform_cosines(cosines[indices], probe_seconds, gallery.seconds[indices])
    probe_offset = _estimate_offset(model, indices, scores, gallery, gallery_size)
    min_offset = probe_offset - MAX_OFFSET_DIFFERENCE
    is_candidate = model.compute_p_values(scores, (probe_offset + min_offset) / 2, gallery_size) <= false_match_rate
    indices, scores = indices[is_candidate], scores[is_candidate]
    offsets = np.full(len(indices), min_offset)
    if len(indices):
        normalized_indices = indices[:MAX_NORMALIZED_CANDIDATES]
        own_offsets = _estimate_gallery_offsets(model, gallery, normalized_indices)
        offsets = np.maximum(offsets, np.pad(own_offsets, (0, len(indices) - len(own_offsets)), "maximum"))
    p_values = model.compute_p_values(scores, (probe_offset + offsets) / 2, gallery_size)
    order = np.argsort(p_values, kind="stable")[: np.count_nonzero(p_values <= false_match_rate)]
    return Matches(indices[order], cosines[indices[order]], p_values[order])


def _find_neighbors(cosines: Floats, count: int, own_index: int | None) -> Ints:
    """Return the indices of the `count` largest cosines, in descending order and without `own_index`."""
    indices = np.argpartition(-cosines, min(count, len(cosines) - 1))[: count + 1]
    indices = indices[indices != own_index]
    return indices[np.argsort(-cosines[indices], kind="stable")][:count]


def _estimate_gallery_offsets(model: LinkModel, gallery: Voiceprints, indices: Ints) -> Floats:
    offsets = []
    for index, cosines in zip(indices.tolist(), gallery.embeddings[indices] @ gallery.embeddings.T, strict=True):
        neighbors = _find_neighbors(cosines, MAX_NEIGHBORS, index)
        scores = model.transform_cosines(cosines[neighbors], gallery.seconds[index], gallery.seconds[neighbors])
        offsets.append(_estimate_offset(model, neighbors, scores, gallery, len(cosines) - 1))
    return np.array(offsets)


def _estimate_offset(
    model: LinkModel, neighbors: Ints, scores: Floats, gallery: Voiceprints, gallery_size: int
) -> float:
    """Return how far a voiceprint's nearest other voices score above the order statistics that `model` expects.

    The nearest voice is left out, because it may be the voiceprint's own.
    """
    embeddings = gallery.embeddings[neighbors[:MAX_NEIGHBORS]]
    is_duplicate = np.triu(embeddings @ embeddings.T > model.duplicate_cosine, 1).any(axis=0)
    positions = np.flatnonzero(~is_duplicate)[1 : COHORT_SIZE + 1]
    if not len(positions):
        return 0.0
    n_voices = gallery_size - int(is_duplicate.sum())
    ranks = np.arange(2, len(positions) + 2)
    expected_scores = model.mean - model.std * special.ndtri((ranks - 0.375) / (n_voices + 0.25))  # Blom's formula
    return float(np.median(scores[positions] - expected_scores)) * n_voices / (n_voices + model.prior_voices)
