import numpy as np
import pytest
from scipy.cluster.vq import vq
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans

from earmark_core.numerics.kmeans import (
    compute_cluster_sums,
    compute_squared_distances,
    quantize_frames,
    refine_codebook,
    train_lbg_codebook,
)


def test_distances_and_labels_match_scipy_across_blocks(rng):
    frames, codebook = rng.normal(size=(3000, 7)), rng.normal(size=(100, 7))
    labels, distortions = quantize_frames(frames, codebook)
    expected_labels, distances = vq(frames, codebook)
    np.testing.assert_array_equal(labels, expected_labels)
    np.testing.assert_allclose(distortions, distances**2)
    np.testing.assert_allclose(compute_squared_distances(frames, codebook), cdist(frames, codebook, "sqeuclidean"))


def test_cluster_sums_include_empty_clusters():
    counts, sums = compute_cluster_sums(np.array([[1.0, 2], [3, 4], [5, 6]]), np.array([2, 0, 2]), 4)
    assert counts.tolist() == [1, 0, 2, 0]
    assert sums.tolist() == [[3, 4], [0, 0], [6, 8], [0, 0]]


def test_lloyd_centroids_match_scikit_learn(rng):
    frames = rng.normal(size=(400, 3))
    expected = KMeans(6, init=frames[:6], tol=0).fit(frames).cluster_centers_
    np.testing.assert_allclose(refine_codebook(frames, frames[:6], max_steps=300, tolerance=0), expected, atol=1e-9)


def test_lloyd_reinitializes_empty_cluster():
    codebook = refine_codebook(np.array([[0.0], [1], [10], [11]]), np.array([[5.0], [1000]]))
    assert sorted(codebook.ravel()) == [0.5, 10.5]


def test_lbg_recovers_true_centers(rng):
    centers = np.array([[0, 0], [10, 1], [30, 30], [41, 29]])
    frames = np.repeat(centers, 200, axis=0) + rng.normal(size=(800, 2))
    assert cdist(centers, train_lbg_codebook(frames, 4)).min(axis=1).max() < 0.3


@pytest.mark.parametrize(("n_frames", "size"), [(1, 4), (5, 64), (200, 1), (200, 7)])
def test_lbg_returns_requested_size_and_preserves_dtype(rng, n_frames, size):
    frames = rng.normal(size=(n_frames, 3)).astype(np.float32)
    codebook = train_lbg_codebook(frames, size)
    assert (codebook.shape, codebook.dtype) == ((size, 3), np.float32)
    assert quantize_frames(frames, codebook)[1].mean() <= (
        1e-5 if size > n_frames else 1.001 * frames.var(axis=0).sum()
    )
