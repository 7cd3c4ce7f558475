"""Databases and a backup written by the release give the same results under the current code."""

import copy
import json
import os

import numpy as np
import pytest
from scipy.io import wavfile
from standardwebhooks import Webhook

from earmark.recognition.cache import get_current_snapshot
from earmark_core.features.utterance import VAD_FRAME_SAMPLES, Utterance
from tests.compatibility.comparison import find_differences
from tests.compatibility.released_data import (
    DATA_DIRECTORY,
    execute_sql,
    read_model_versions,
    read_scores,
    receive_webhooks,
    resume_training,
    wait_for_training,
    wait_until,
)
from tests.harness.deployment import open_app_state

SCORING_TOLERANCE = 1e-3  # allows for another CPU's BLAS
DETECTOR_TOLERANCE = 0.05  # for durations that are measured again, by another speech detector than the release's
SLOW = pytest.mark.skipif(not os.environ.get("REBUILD_ALL_GROUPS"), reason="takes 30 s; set REBUILD_ALL_GROUPS=1")
CASES = [("sqlite", "sqlite"), ("postgres", "postgres"), ("backup", "sqlite"), ("backup", "postgres")]
DEFAULT_ENGINE_REQUESTS = ("identify alto", "verify alto", "identify impostor", "verify impostor")


def select_decision(result):
    """Drop the numbers, which depend on the speech detector."""
    return {key: value for key, value in result.items() if key not in ("speech_seconds", "candidates", "classifiers")}


def select_decisions(results_by_group):
    return {
        group: {request: select_decision(result) for request, result in results.items()}
        for group, results in results_by_group.items()
    }


def load_released_utterance(probe):
    """Return the probe as the release's speech detector gave it to the models."""
    labels = json.loads((DATA_DIRECTORY / "voice_activity.json").read_text())[probe]
    is_speech = np.array([*labels["is_speech"]]) == "1"
    samples = wavfile.read(DATA_DIRECTORY / f"{probe}.wav")[1][: len(is_speech) * VAD_FRAME_SAMPLES].astype(np.float32)
    return Utterance((samples - samples.mean()) * labels["rms"] / samples.std(), is_speech, labels["snr_db"])


@pytest.fixture(params=CASES, ids="-on-".join)
def released_service(request, get_released_service):
    return get_released_service(*request.param)


def test_no_row_is_missing(released_service):
    _, expected, actual = released_service
    assert list(find_differences(expected["row_counts"], actual["row_counts"])) == []


def test_listings_equal_the_release_and_every_group_awaits_a_refit(released_service):
    _, expected, actual = released_service
    listings = copy.deepcopy(expected["listings"])
    for group in listings["groups"]["groups"]:
        group["revision"] += group["name"] in expected["manifest"]["model_versions"]
    # These are computed at each request, under the present decision rule.
    listings["groups/customers/evaluation"]["refused"] = {"total": 1}
    for operating_point in listings["groups/customers/trade-off"]["rates"]:
        del operating_point["refused"]
    assert list(find_differences(listings, actual["listings"], SCORING_TOLERANCE)) == []


def test_jobs_equal_the_release(released_service):
    _, expected, actual = released_service
    assert list(find_differences(expected["jobs"], actual["jobs"], DETECTOR_TOLERANCE)) == []


def test_keys_opt_outs_and_replay_fingerprints_still_apply(released_service):
    _, expected, actual = released_service
    access = expected["access"] | {"replay": select_decision(expected["access"]["replay"])}
    assert list(find_differences(access, actual["access"], SCORING_TOLERANCE)) == []


def test_stored_models_give_the_released_decisions_until_the_refit(released_service):
    _, expected, actual = released_service
    assert actual["model_versions"] == expected["manifest"]["model_versions"]
    assert list(find_differences(select_decisions(expected["scores"]), actual["scores"], SCORING_TOLERANCE)) == []


def test_stored_models_give_the_released_scores_for_the_same_speech(released_service):
    deployment, expected, _ = released_service
    state = open_app_state(deployment)
    utterances = {probe: load_released_utterance(probe) for probe in ("alto", "impostor")}
    for group, results in expected["scores"].items():
        _, snapshot = get_current_snapshot(state, group)
        for request, result in results.items():
            operation, _, name = request.partition(" ")
            if operation != "identify":
                continue
            _, recognizer = snapshot.get_recognizer(None if name in utterances else name)
            recognition = recognizer.decide_identity(utterances.get(name, utterances["alto"]), 0.05)
            scores = dict(zip(np.array(snapshot.names)[recognition.candidates], recognition.scores, strict=True))
            expected_scores = {candidate["speaker"]: candidate["score"] for candidate in result["candidates"]}
            assert list(find_differences(expected_scores, scores, SCORING_TOLERANCE)) == [], (group, request)


@pytest.mark.parametrize("case", CASES[1:], ids="-on-".join)
def test_pending_groups_are_trained(get_released_service, case):
    _, expected, actual = get_released_service(*case)
    decisions = select_decisions(expected["pending_scores"])
    assert decisions
    assert list(find_differences(decisions, actual["pending_scores"], SCORING_TOLERANCE)) == []


def test_released_procrastinate_jobs_leave_the_queue(get_released_service):
    deployment, _, _ = get_released_service("postgres", "postgres")
    wait_until(lambda: not execute_sql(deployment, "SELECT id FROM procrastinate_jobs"), timeout_s=30)


def test_pending_webhook_is_signed_with_the_released_secret(released_service):
    deployment, expected, _ = released_service
    with receive_webhooks(204) as (url, requests):
        execute_sql(deployment, f"UPDATE webhooks SET url = '{url}'")
        execute_sql(deployment, "UPDATE webhook_deliveries SET due_at = created_at")
        wait_until(lambda: not execute_sql(deployment, "SELECT id FROM webhook_deliveries"), timeout_s=30)
    assert len(requests) == expected["row_counts"]["webhook_deliveries"] > 0
    for body, headers in requests:
        Webhook(expected["manifest"]["webhook_secret"]).verify(body, headers)
        call = expected["listings"]["groups/customers/calls/ended"]
        assert list(find_differences(call, json.loads(body)["data"])) == []


@pytest.mark.parametrize(
    "group", ["customers", pytest.param("classifiers", marks=SLOW), pytest.param("passphrase", marks=SLOW)]
)
def test_refit_after_the_upgrade_keeps_the_decisions(get_released_service, group):
    deployment, expected, _ = get_released_service("sqlite", "sqlite")
    resume_training(deployment, group)
    with deployment.create_http_client() as client:
        wait_for_training(client, group)
        results = read_scores(client, group)
    assert read_model_versions(deployment)[group] != expected["model_versions"][group]
    assert results.keys() == expected["scores"][group].keys()
    decisions = {request: select_decision(expected["scores"][group][request]) for request in DEFAULT_ENGINE_REQUESTS}
    assert list(find_differences(decisions, results, SCORING_TOLERANCE)) == []
