"""Key permissions, result redaction, and the limits that apply across replicas."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from earmark.access.tokens import PRINCIPAL_CACHE_TTL_S

UNREACHABLE_RATE = {"false_match_rate": 1e-6}


def test_identify_key_receives_only_decision_and_speaker(trained_group, new_key_client, voices):
    restricted_group, clip = trained_group.with_client(new_key_client("identify")), voices["alto"][0]
    for result in (restricted_group.identify_speaker(clip, top_k=1000), restricted_group.verify_speaker("alto", clip)):
        assert (result["decision"], result["speaker"], result["candidates"]) == ("match", "alto", [])
        assert "baritone" not in str(result)
    scores_group = trained_group.with_client(new_key_client("identify", scores=True))
    assert len(scores_group.identify_speaker(clip)["candidates"]) == 2

    files = [("audio", path.read_bytes()) for path in voices["alto"][:2]]
    comparison = restricted_group.http.post("/v1/compare", files=files).json()
    assert (comparison["score"], comparison["probability"]) == (None, None)
    assert restricted_group.http.post("/v1/compare", files=files, params={"false_match_rate": 0.5}).status_code == 403


@pytest.mark.parametrize(
    ("path", "params", "status_with_scores"),
    [
        ("/identify", {"false_match_rate": 0.3}, 403),
        ("/speakers/alto/verify", {"false_match_rate": 0.3}, 403),
        ("/fuse", {"false_match_rate": 0.3}, 403),
        ("/speakers/alto/verify", {"evaluation": True}, 403),
        ("/identify", {"engine": "vq"}, 200),
        ("/fuse", {}, 200),
    ],
)
def test_identify_key_cannot_raise_impostor_acceptance(
    trained_group, new_key_client, voices, path, params, status_with_scores
):
    group_clients = (
        trained_group.with_client(new_key_client("identify")),
        trained_group.with_client(new_key_client("identify", scores=True)),
        trained_group,
    )
    statuses = [client.post(path, voices["alto"][0], **params).status_code for client in group_clients]
    assert statuses == [403, status_with_scores, 200]


def test_any_key_can_lower_false_match_rate(trained_group, new_key_client, voices):
    restricted_group = trained_group.with_client(new_key_client("identify"))
    assert restricted_group.identify_speaker(voices["alto"][0], false_match_rate=0.001)["false_match_rate"] == 0.001


def test_enrollment_names_similar_speaker_only_with_scores_permission(trained_group, new_key_client, voices):
    responses = [
        client.enroll_speaker("twin", voices["alto"][0])["recordings"][0]
        for client in (trained_group.with_client(new_key_client("enrol")), trained_group)
    ]
    trained_group.delete("/speakers/twin")
    trained_group.wait_until_trained()
    assert [response["sounds_like"] for response in responses] == [None, "alto"]


def test_throttle_allows_ten_concurrent_failures_across_replicas(
    trained_group, new_key_client, service, replica, voices, problem
):
    group_clients = [
        trained_group.with_client(new_key_client("identify", deployment=node)) for node in (service, replica)
    ]

    def verify_as_impostor(index):
        client = group_clients[index % 2]
        return client.post("/speakers/baritone/verify", voices["mezzo"][0], **UNREACHABLE_RATE).status_code

    with ThreadPoolExecutor(16) as pool:
        assert Counter(pool.map(verify_as_impostor, range(16))) == {200: 10, 429: 6}
    target_response = trained_group.post("/speakers/baritone/verify", voices["baritone"][0])
    assert problem(target_response) == (429, "speaker_throttled")
    assert 0 < int(target_response.headers["Retry-After"]) <= 30
    assert trained_group.verify_speaker("alto", voices["alto"][0])["decision"] == "match"
    assert trained_group.verify_speaker("baritone", voices["baritone"][0], evaluation=True)["decision"] == "match"
    assert trained_group.get("/speakers/baritone")["failed_verifications"] == 10

    trained_group.delete("/speakers/baritone/throttle").raise_for_status()
    assert verify_as_impostor(0) == 200
    assert trained_group.get("/speakers/baritone")["failed_verifications"] == 1
    assert trained_group.verify_speaker("baritone", voices["baritone"][0])["decision"] == "match"
    assert trained_group.get("/speakers/baritone")["failed_verifications"] == 0


def test_rate_limit_applies_across_replicas(new_key_client, replica, problem):
    client = new_key_client("identify", calls_per_minute=20)
    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(client.get, ["/v1/key", f"{replica.url}/v1/key"] * 15))
    assert Counter(response.status_code for response in responses) == {200: 20, 429: 10}
    assert problem(rejection := client.get("/v1/key")) == (429, "rate_limited")
    assert 0 < int(rejection.headers["Retry-After"]) <= 60
    assert new_key_client("identify").get("/v1/key").status_code == 200


def test_revocation_propagates_to_other_replica(new_key_client, replica, http):
    client = new_key_client("identify", deployment=replica)
    assert client.get("/v1/key").status_code == 200
    http.delete(f"/v1/keys/{client.key_id}").raise_for_status()
    time.sleep(PRINCIPAL_CACHE_TTL_S)
    assert client.get("/v1/key").status_code == 401


def test_decision_record_matches_result_and_is_paginated(trained_group, new_key_client, voices):
    client = new_key_client("identify")
    result = trained_group.with_client(client).identify_speaker(
        voices["alto"][0], reference="call-7", false_match_rate=0.1
    )
    later_result = trained_group.verify_speaker("alto", voices["mezzo"][0], reference="call-7", **UNREACHABLE_RATE)
    record = trained_group.get(f"/answers/{result['id']}")
    shared_fields = ("id", "decision", "speaker", "false_match_rate", "revision", "model", "engine")
    assert [record[field] for field in shared_fields] == [result[field] for field in shared_fields]
    assert (record["reference"], record["key_id"], record["call"]) == ("call-7", client.key_id, "identify")

    first_page = trained_group.get("/answers", reference="call-7", limit=1)
    (latest_record,) = first_page["answers"]
    assert (latest_record["speaker"], latest_record["score"]) == ("alto", later_result["candidates"][0]["score"])
    second_page = trained_group.get("/answers", reference="call-7", after=first_page["next"])
    assert second_page == {"answers": [record], "next": None}


def test_only_admin_can_shorten_expiry(group, new_key_client, voices, problem):
    enroll_only_group = group.with_client(new_key_client("enrol"))
    enroll_only_group.enroll_speaker("alto", voices["alto"][0], expires_at="2100-01-01")
    url = f"{group.url}/speakers/alto"
    assert problem(enroll_only_group.http.patch(url, json={"expires_at": "2099-01-01"})) == (403, "forbidden")
    response = enroll_only_group.http.patch(url, json={"expires_at": "2101-01-01"})
    assert response.json()["expires_at"] == "2101-01-01T00:00:00Z"
    assert group.http.patch(url, json={"expires_at": "2099-01-01"}).status_code == 200
    group.delete()


def test_audit_log_records_actor_and_action_and_survives_erasure(group, new_key_client, http, voices):
    group.with_client(new_key_client("enrol", name="branch")).enroll_speaker("alto", voices["alto"][0])
    assert http.get("/v1/audit", params={"group": group.name}).json()["events"][0]["speaker"] == "alto"
    admin_group = group.with_client(new_key_client("admin", name="officer"))
    admin_group.http.get(f"{group.url}/speakers/alto/export").raise_for_status()
    admin_group.delete("/speakers/alto")

    params = {"group": group.name, "speaker": "alto", "limit": 2}
    first_page = http.get("/v1/audit", params=params).json()
    second_page = http.get("/v1/audit", params=params | {"after": first_page["next"]}).json()
    released_cursor = first_page["events"][-1]["id"]  # the `next` of release 0.1.0
    assert http.get("/v1/audit", params=params | {"after": released_cursor}).json() == second_page
    assert [(event["actor"], event["action"]) for event in first_page["events"] + second_page["events"]] == [
        ("officer", "erase_speaker"),
        ("officer", "export_speaker"),
        ("branch", "enrol"),
    ]
    assert "alto" not in http.get("/v1/audit", params={"group": group.name}).text
