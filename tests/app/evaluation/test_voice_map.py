import numpy as np
import pytest
from scipy.spatial.distance import pdist

from earmark.evaluation.voice_map import project_to_2d


def test_projection_preserves_distances_of_planar_data(rng):
    plane = rng.standard_normal((40, 2)) * [3, 1]
    vectors = plane @ np.linalg.qr(rng.standard_normal((50, 2))).Q.T + 7
    points, explained_variance = project_to_2d(vectors)
    assert (explained_variance, np.abs(points).max()) == pytest.approx((1, 1))
    np.testing.assert_allclose(pdist(points) / pdist(points).max(), pdist(plane) / pdist(plane).max())
    np.testing.assert_allclose(project_to_2d(vectors[::-1])[0][::-1], points)
    assert project_to_2d(rng.standard_normal((40, 50)))[1] < 0.3


def test_single_vector_projects_to_origin(rng):
    assert project_to_2d(rng.standard_normal((1, 50)))[0].tolist() == [[0, 0]]


def test_empty_group_has_no_map_or_trade_off(group, problem):
    for path in ("/map", "/trade-off"):
        assert problem(group.http.get(group.url + path)) == (409, "no_speakers")


def test_map_and_trade_off_of_trained_group(neural, new_group, voices):
    group = new_group(neural, false_match_rate=0.03)
    for name, clip in {"ana": voices["alto"][0], "ben": voices["baritone"][0], "twin": voices["alto"][1]}.items():
        group.enroll_speaker(name, clip)
    map_points = group.wait_until_trained().get("/map")["voices"]
    ana_ben, ana_twin, ben_twin = pdist([(voice["x"], voice["y"]) for voice in map_points])
    assert ana_twin < min(ana_ben, ben_twin)
    sample = group.get("/map", limit=2)
    assert (sample["speakers"], len(sample["voices"])) == (3, 2)

    operating_points = group.get("/trade-off")["rates"]
    rates = [point["false_match_rate"] for point in operating_points]
    false_reject_rates = [point["refused"] for point in operating_points]
    assert 0.03 in rates
    assert (np.diff(rates) > 0).all()
    assert (np.diff(false_reject_rates) <= 0).all()
    assert 1 >= false_reject_rates[0] > false_reject_rates[-1] >= 0
    assert group.get("/trade-off", speech_seconds=1)["rates"][-1]["refused"] > false_reject_rates[-1]

    group.delete("/speakers/twin").raise_for_status()
    assert [voice["speaker"] for voice in group.get("/map")["voices"]] == ["ana", "ben"]
