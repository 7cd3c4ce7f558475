import csv
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qsl

import numpy as np
import pytest

from earmark.audio.decode import decode_audio

N_SPEAKERS = 35
N_TARGET_CALLS = 12 * N_SPEAKERS  # sorted before the impostor calls


@pytest.fixture(scope="module")
def trained_group(new_group, neural, calls):
    return new_group(neural, false_match_rate=0.05).enroll_directories(sorted((calls / "enrol").iterdir()))


def test_every_audio_form_gives_its_stated_outcome(trained_group, shared):
    with (shared / "audio-forms/cases.csv").open() as file:
        cases = list(csv.DictReader(file))
    outcomes = {}
    for case in cases:
        response = trained_group.post(
            "/identify", shared / "audio-forms" / case["file"], **dict(parse_qsl(case["query"]))
        )
        outcomes[case["file"], case["query"]] = response.json()["code" if response.status_code == 422 else "speaker"]
    assert outcomes == {(case["file"], case["query"]): case["expect"] for case in cases}


def test_enrolled_speakers_are_identified_and_impostors_rejected(trained_group, calls):
    paths = sorted((calls / "landline").glob("*/*"))
    target_paths, impostor_paths = paths[:N_TARGET_CALLS:3], paths[N_TARGET_CALLS:]
    with ThreadPoolExecutor(2) as executor:
        target_results = list(executor.map(trained_group.identify_speaker, target_paths))
        impostor_results = list(executor.map(trained_group.identify_speaker, impostor_paths))
    is_correct = [
        result["speaker"] == path.parent.name for result, path in zip(target_results, target_paths, strict=True)
    ]
    assert np.mean(is_correct) >= 0.8
    assert np.mean([result["decision"] == "match" for result in impostor_results]) <= 0.08
    assert np.mean([result["decision"] == "unknown" for result in impostor_results]) >= 0.75


def test_trade_off_estimate_agrees_with_the_measured_frr(trained_group, calls):
    paths = sorted((calls / "landline").glob("*/*"))[:N_TARGET_CALLS:4]

    def is_refused(path):
        result = trained_group.verify_speaker(path.parent.name, path, false_match_rate=0.01, evaluation=True)
        return result["decision"] != "match"

    with ThreadPoolExecutor(2) as executor:
        measured_frr = np.mean(list(executor.map(is_refused, paths)))
    curve = {point["false_match_rate"]: point["refused"] for point in trained_group.get("/trade-off")["verify_rates"]}
    assert measured_frr / 1.5 < curve[0.01] < 1.5 * measured_frr


def test_a_result_follows_the_contract(trained_group, calls):
    result = trained_group.identify_speaker(calls / "enrol-extra/ls1272" / "05.wav", top_k=1000)
    assert (result["decision"], result["speaker"], result["engine"]) == ("match", "ls1272", "neural")
    assert result["revision"] == trained_group.get()["trained_revision"]
    scores = [candidate["score"] for candidate in result["candidates"]]
    assert len(scores) == N_SPEAKERS
    assert scores == sorted(scores, reverse=True)
    assert 0.9 < sum(candidate["probability"] for candidate in result["candidates"]) <= 1 + 1e-6


def test_verify_scores_only_the_claimed_speaker(trained_group, calls):
    probe_path = calls / "enrol-extra/ls1272" / "05.wav"
    target_result = trained_group.verify_speaker("ls1272", probe_path)
    impostor_result = trained_group.verify_speaker("ls1462", probe_path)
    assert target_result["decision"] == "match"
    assert (impostor_result["decision"], impostor_result["speaker"]) == ("unknown", None)
    assert [candidate["speaker"] for candidate in impostor_result["candidates"]] == ["ls1462"]
    assert target_result["lowest_supported_rate"] < trained_group.identify_speaker(probe_path)["lowest_supported_rate"]


def test_a_short_impostor_utterance_is_scored_but_inconclusive(trained_group, calls):
    utterance = (
        decode_audio((calls / "landline/unknown/ls1116-01.wav").read_bytes()).get_utterance().truncate_speech(0.6)
    )
    result = trained_group.identify_speaker(
        utterance.samples.astype("<f4").tobytes(), encoding="f32le", sample_rate=8000
    )
    assert (result["decision"], result["reason"]) == ("inconclusive", "more_speech")
    assert len(result["candidates"]) == 5


def test_compare_accepts_the_same_speaker_and_rejects_another(neural, calls):
    def compare_files(*paths):
        files = [("audio", (calls / path).read_bytes()) for path in paths]
        return neural.post("/v1/compare?false_match_rate=0.05", files=files).raise_for_status().json()["decision"]

    assert compare_files("enrol-wideband/ls1272/01.flac", "enrol/ls1272/02.wav") == "match"
    assert compare_files("enrol-wideband/ls1272/03.flac", "enrol/ls1272/04.wav") == "match"
    assert compare_files("enrol/ls1272/01.wav", "enrol/ls1585/02.wav") == "unknown"


def test_labeled_calls_are_evaluated_and_tighten_the_calibration(trained_group, calls, problem):
    target_paths = sorted(calls.glob("landline/ls1272/*"))
    impostor_paths = sorted(calls.glob("landline/unknown/*"))[:10]
    assert trained_group.post("/labelled-calls", *target_paths[:4], speaker="ls1272").json()["added"] == 4
    assert trained_group.post("/labelled-calls", *impostor_paths, stranger=True).json()["total"] == 14
    duplicate_response = trained_group.post("/labelled-calls", calls / "enrol/ls1272/01.wav", speaker="ls1272")
    assert problem(duplicate_response) == (409, "already_enrolled")
    evaluation = trained_group.wait_until_trained().get("/evaluation")
    n_false_rejects = sum(trained_group.identify_speaker(path)["speaker"] != "ls1272" for path in target_paths[:4])
    n_false_accepts = sum(trained_group.identify_speaker(path)["decision"] == "match" for path in impostor_paths)
    assert (evaluation["refused"]["count"], evaluation["refused"]["total"]) == (n_false_rejects, 4)
    assert (evaluation["admitted"]["count"], evaluation["admitted"]["total"]) == (n_false_accepts, 10)

    def count_matches():
        return sum(trained_group.identify_speaker(path)["decision"] == "match" for path in target_paths)

    n_matches_before = count_matches()
    trained_group.post(
        "/labelled-calls", *target_paths, stranger=True
    ).raise_for_status()  # simulates an impostor with the same voice
    trained_group.wait_until_trained()
    assert count_matches() < n_matches_before
    assert trained_group.delete("/labelled-calls").status_code == 204
    assert trained_group.wait_until_trained().get("/evaluation")["admitted"]["total"] == 0


def test_a_speaker_enrolled_under_two_names_is_flagged(trained_group, calls):
    clips = sorted((calls / "enrol-extra/ls1272").iterdir())
    (recording, *_) = trained_group.enroll_speaker("double", *clips[:4], wait=True)["recordings"]
    assert (recording["flags"], recording["sounds_like"]) == (["sounds_like_another_speaker"], "ls1272")
    assert trained_group.get("/report")["confusable_pairs"][0]["speakers"] == ["double", "ls1272"]
    results = [trained_group.identify_speaker(path) for path in sorted(calls.glob("landline/ls1272/*"))]
    ambiguous_outcomes = [
        (entry["decision"], entry["speaker"]) for entry in results if entry["reason"] == "close_speakers"
    ]
    assert ambiguous_outcomes.count(("inconclusive", None)) == len(ambiguous_outcomes) >= 3
    trained_group.delete("/speakers/double")
