import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.neighbors import KNeighborsClassifier

from earmark_core.classifiers.knn import Knn, NearestNeighborSearch


@pytest.mark.parametrize(("n_stored", "k"), [(5, 8), (33, 1), (33, 30), (1000, 16), (70_001, 5)])
def test_search_is_exact(n_stored, k, rng):
    stored_frames, frames = rng.standard_normal((n_stored, 6), np.float32), rng.standard_normal((70, 6), np.float32)
    distances = cdist(frames, stored_frames)
    actual = np.take_along_axis(distances, NearestNeighborSearch(stored_frames)(frames, k), axis=1)
    np.testing.assert_allclose(np.sort(actual), np.sort(distances)[:, :k], atol=1e-4)


@pytest.mark.parametrize(("k", "vote"), [(1, "majority"), (4, "majority"), (7, "share")])
def test_votes_match_scikit_learn(k, vote, rng):
    speakers, probe = rng.standard_normal((3, 80, 4), np.float32), rng.standard_normal((90, 4), np.float32)
    vote_fractions = KNeighborsClassifier(k).fit(np.concatenate(speakers), np.repeat(range(3), 80)).predict_proba(probe)
    is_majority = vote_fractions == vote_fractions.max(axis=1, keepdims=True)
    frame_scores = np.sqrt(vote_fractions) if vote == "share" else is_majority / is_majority.sum(axis=1, keepdims=True)
    knn = Knn(k=k, vote=vote)
    np.testing.assert_allclose(
        knn.build_preprocessed_scorer(knn.fit_preprocessed(list(speakers), rng))(probe), frame_scores.mean(axis=0)
    )
