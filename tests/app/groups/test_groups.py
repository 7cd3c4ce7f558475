import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest


def test_defaults_and_partial_updates(http):
    url = f"/v1/groups/{uuid.uuid4().hex}"
    created = http.put(url).json()
    assert (created["engine"], created["false_match_rate"], created["mode"]) == ("auto", 0.01, "free-speech")
    assert created["classifiers"] == ["advqsi:mfcc", "advqsi:lar"]
    http.put(url, json={"false_match_rate": 0.001})
    changed = http.put(url, json={"engine": "vq:lar"}).json()
    assert (changed["engine"], changed["false_match_rate"]) == ("vq:lar", 0.001)
    assert http.get(url).json() == changed


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"engine": "nonsense"}, (422, "unknown_engine")),
        ({"engine": "vq:nonsense"}, (422, "unknown_engine")),
        ({"classifiers": ["vq:mfcc:3of2"]}, (422, "unknown_engine")),
        ({"engine": "dtw"}, (422, "needs_passphrase")),
        ({"engine": "neural"}, (409, "engine_unavailable")),
        ({"parameters": {"vq": {"codebook_size": 0}}}, (422, "invalid_parameters")),
        ({"parameters": {"vq": {"codebook": 8}}}, (422, "invalid_parameters")),
        ({"parameters": {"vq:lar": {"features": {"n_filters": 8}}}}, (422, "invalid_parameters")),
        ({"parameters": {"vq": {"cohort_normalisation": {"cohort_size": 0}}}}, (422, "invalid_parameters")),
        ({"false_match_rate": 1}, (422, "invalid_request")),
        ({"rate": 0.001}, (422, "invalid_request")),
    ],
)
def test_invalid_settings_create_no_group(http, problem, settings, expected):
    url = f"/v1/groups/{uuid.uuid4().hex}"
    assert problem(http.put(url, json=settings)) == expected
    assert problem(http.get(url)) == (404, "group_not_found")


def test_pagination_lists_each_group_once(http):
    prefix = uuid.uuid4().hex
    for index in range(5):
        http.put(f"/v1/groups/{prefix}{index}")
    names, params = [], {"limit": 2}
    while True:
        page = http.get("/v1/groups", params=params).json()
        names += [group["name"] for group in page["groups"]]
        if page["next"] is None:
            break
        params["after"] = page["next"]
    assert [name for name in names if name.startswith(prefix)] == [f"{prefix}{index}" for index in range(5)]


def test_concurrent_first_enrollments_create_one_group(group, voices):
    group.delete()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda name: group.enroll_speaker(name, voices[name][0]), voices))
    assert (group.get()["speakers"], group.get()["revision"]) == (3, 3)
    group.delete()


def test_recreated_group_has_no_previous_speakers(group, voices, problem):
    group.enroll_speaker("alto", voices["alto"][0], wait=True)
    group.identify_speaker(voices["alto"][1])
    assert group.delete().status_code == 204
    assert problem(group.post("/identify", voices["alto"][1])) == (404, "group_not_found")
    group.put(classifiers=[])
    assert problem(group.post("/identify", voices["alto"][1])) == (409, "no_speakers")
    group.enroll_speaker("mezzo", voices["mezzo"][0], wait=True)
    assert [candidate["speaker"] for candidate in group.identify_speaker(voices["alto"][1])["candidates"]] == ["mezzo"]
