"""The shipped default of `synthetic_speech`, on real and synthetic speech, and an operator's detector."""

import uuid
from dataclasses import replace

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

from earmark.access.principals import Principal
from earmark.audio.decode import decode_audio
from earmark.audio.voices import VOICES_DIRECTORY
from earmark.base.errors import StartupError
from earmark.db.tables.groups import Group
from earmark.engines.synthetic_detector import load_synthetic_detector
from earmark.enrollment.enroll import enroll_speaker
from earmark.enrollment.speakers import describe_speaker
from earmark.fraud.synthetic_speech import SyntheticSpeechCheck, is_synthetic
from earmark.groups.service import configure_group, read_group
from earmark.pipeline.checks import RecognitionPipeline, RecognitionRequest
from earmark.pipeline.uploads import decide_with_engine
from earmark.schemas.groups import GroupSettings
from earmark.schemas.recognition import Answer, Candidate, EngineQuery
from earmark.schemas.speakers import EnrollQuery
from earmark.state.app_state import create_app_state
from earmark.training.job import train_group
from earmark_client import Client
from earmark_core.features.utterance import RATE_HZ, Utterance
from earmark_core.synthetic_speech.detector import load_builtin_detector
from tests.harness.audio_files import build_multipart_files, read_pcm
from tests.harness.deployment import DEFAULT_POLICY_SETTINGS, Deployment

ESPEAK_ENROLLMENT, ESPEAK_CALL = sorted((VOICES_DIRECTORY / "calls/unknown").iterdir())
REFUSED = ("unknown", "synthetic_speech", None, True)
MATCH = Answer(
    decision="match",
    reason=None,
    speaker="ana",
    candidates=[Candidate(speaker="ana", score=6, probability=0.99)],
    engine="builtin",
    model="",
    revision=1,
    speech_seconds=4,
    false_match_rate=0.01,
    lowest_supported_rate=0.01,
)


def summarize_result(result):
    return result["decision"], result["reason"], result["speaker"], result["synthetic"]


def stream_call(group, paths, **options):
    with Client(str(group.http.base_url), group.http.headers["Authorization"].removeprefix("Bearer ")) as client:
        call_id, pcm = uuid.uuid4().hex, read_pcm(paths)
        results = list(client.stream(group.name, [pcm], call_id=call_id, encoding="s16le", sample_rate=8000, **options))
        return results, client.call(group.name, call_id)


@pytest.fixture(scope="module")
def default_http(tmp_path_factory):
    with (
        Deployment(tmp_path_factory.mktemp("default"), None, DEFAULT_POLICY_SETTINGS) as deployment,
        deployment.create_http_client() as client,
    ):
        yield client


def test_real_speech_is_enrolled_and_matched_by_default(default_http, new_group, shared):
    group = new_group(default_http, false_match_rate=0.2)
    enrolled = group.enroll_speaker("ana", *sorted((shared / "speech/bank/enrol/hv55").iterdir()), wait=True)
    assert not any("synthetic_speech" in recording["flags"] for recording in enrolled["recordings"])
    first_call, second_call, *_ = sorted((shared / "speech/bank/other-day/hv55").iterdir())
    assert summarize_result(group.verify_speaker("ana", first_call)) == ("match", None, "ana", False)
    results, _ = stream_call(group, [second_call], speaker="ana")
    assert summarize_result(results[-1]) == ("match", None, "ana", False)
    assert summarize_result(group.verify_speaker("ana", ESPEAK_CALL)) == REFUSED, "although the voice differs"


def test_synthetic_speech_is_refused_by_default_on_every_path(default_http, new_group):
    group = new_group(default_http, false_match_rate=0.2, replay_days=0)
    assert group.get()["synthetic_speech"] == "refuse"
    (recording,) = group.enroll_speaker("ana", ESPEAK_ENROLLMENT)["recordings"]
    assert (recording["held"], recording["flags"]) == (True, ["synthetic_speech"])
    default_http.post(f"{group.url}/speakers/ana/recordings/{recording['id']}/confirm").raise_for_status()
    group.wait_until_trained()

    result = group.verify_speaker("ana", ESPEAK_CALL)
    assert summarize_result(result) == REFUSED
    assert group.get(f"/answers/{result['id']}")["reason"] == "synthetic_speech"
    assert group.get("/speakers/ana")["failed_verifications"] == 1
    assert summarize_result(group.identify_speaker(ESPEAK_CALL, evaluation=True)) == REFUSED
    assert summarize_result(group.post("/identify-batch", ESPEAK_CALL).json()["results"][0]["answer"]) == REFUSED
    results, call = stream_call(group, [ESPEAK_CALL], speaker="ana")
    assert all(result["decision"] != "match" for result in results)
    assert summarize_result(results[-1]) == summarize_result(call) == REFUSED
    assert 'fraud_detections_total{call="identify",check="synthetic_speech"} 2' in default_http.get("/metrics").text

    for policy, expected_synthetic in [("flag", True), ("off", None)]:
        group.put(synthetic_speech=policy).raise_for_status()
        result = group.verify_speaker("ana", ESPEAK_CALL)
        assert summarize_result(result) == ("match", None, "ana", expected_synthetic)
    assert group.put(synthetic_speech=None).json()["synthetic_speech"] == "refuse"

    flagging_group = new_group(default_http, synthetic_speech="flag")
    (recording,) = flagging_group.enroll_speaker("ana", ESPEAK_ENROLLMENT)["recordings"]
    assert (recording["held"], recording["flags"]) == (False, ["synthetic_speech"])


def test_a_comparison_is_refused_by_default_if_either_recording_is_synthetic(default_http, shared):
    def summarize_comparison(*paths):
        files = build_multipart_files(*(path.read_bytes() for path in paths))
        comparison = default_http.post("/v1/compare", files=files).raise_for_status().json()
        return comparison["reason"] == "synthetic_speech", comparison["synthetic"], comparison["decision"] == "match"

    real_call = min((shared / "speech/bank/other-day/hv55").iterdir())
    assert summarize_comparison(real_call, real_call) == (False, False, True)
    for paths in [(ESPEAK_CALL, ESPEAK_CALL), (ESPEAK_CALL, real_call), (real_call, ESPEAK_CALL)]:
        assert summarize_comparison(*paths) == (True, True, False)


def test_a_flagged_call_does_not_update_the_voiceprint(context, voices):
    name, principal, query = uuid.uuid4().hex, Principal(), EngineQuery()
    settings = GroupSettings(classifiers=[], update_voiceprints=True, synthetic_speech="flag", replay_days=0)
    configure_group(context, principal, name, settings)
    waveforms = [decode_audio(path.read_bytes()) for path in voices["baritone"]]
    enroll_speaker(context, principal, name, "ana", waveforms, EnrollQuery(consent="form-17"))
    train_group(context, read_group(context, name).id)
    call_paths = sorted((VOICES_DIRECTORY / "calls/synthetic-baritone").iterdir())
    utterance = Utterance.concatenate([decode_audio(path.read_bytes()).get_utterance() for path in call_paths])

    def count_recordings_after_call(detector_score):
        state = replace(context, synthetic_detector=lambda _: detector_score)
        pipeline = RecognitionPipeline(state, RecognitionRequest(principal, name, query, "verify", "ana"))
        group, snapshot, claimed_index = pipeline.load_models()
        result = decide_with_engine(query, group, snapshot, utterance, claimed_index)
        result = pipeline.finalize_result(pipeline.run_fraud_checks(group, result, utterance, snapshot.ids[0], []))
        assert result.decision == "match"
        return len(describe_speaker(context, name, "ana").recordings)

    assert [count_recordings_after_call(1.0), count_recordings_after_call(-1.0)] == [4, 5]


def save_onnx_detector(path, body, input_shape="1, N"):
    header = '<ir_version: 10, opset_import: ["" : 17]>'
    onnx.save(
        onnx.parser.parse_model(f"{header} detector (float[{input_shape}] x) => (float[A, B] y) {{{body}}}"), path
    )
    return path


@pytest.fixture
def mean_detector_state(context, tmp_path):
    """A state whose detector is an ONNX file that scores speech by its mean."""
    path = save_onnx_detector(tmp_path / "mean.onnx", "y = ReduceMean<axes = [1]>(x)")
    return replace(context, synthetic_detector=load_synthetic_detector(path))


def make_utterance(sign, seconds):
    return Utterance(np.full(int(seconds * RATE_HZ), 0.05 * sign, np.float32), np.ones(int(seconds * 100), bool), 30.0)


def test_an_onnx_detector_decides_and_nan_is_a_detection(mean_detector_state):
    detections = [is_synthetic(mean_detector_state, make_utterance(sign, 2)) for sign in (1, -1, np.nan)]
    assert detections == [True, False, True]


def test_an_early_detection_withholds_a_live_match_until_the_speech_is_conclusive(mean_detector_state):
    check, group = SyntheticSpeechCheck(mean_detector_state), Group(settings={"synthetic_speech": "refuse"})
    results = [
        check.check_decision(group, MATCH, make_utterance(sign, seconds), can_reject=False, is_decided=False)
        for sign, seconds in [(1, 1.5), (-1, 2.5), (-1, 4)]
    ]
    assert [(result.reason, result.speaker) for result in results] == [("more_speech", None)] * 2 + [(None, "ana")]
    withdrawn = check.check_decision(group, results[-1], make_utterance(1, 8), can_reject=True, is_decided=True)
    assert summarize_result(dict(withdrawn)) == REFUSED
    assert check.check_decision(group, withdrawn, make_utterance(-1, 15), can_reject=True, is_decided=True).synthetic


def test_only_a_conclusive_detection_stays_flagged(mean_detector_state):
    check, group = SyntheticSpeechCheck(mean_detector_state), Group(settings={"synthetic_speech": "flag"})
    results = [
        check.check_decision(group, MATCH, make_utterance(sign, seconds), can_reject=False, is_decided=seconds > 2)
        for sign, seconds in [(1, 1.5), (-1, 4), (1, 8), (-1, 15)]
    ]
    assert [result.synthetic for result in results] == [True, False, True, True]


def test_later_speech_withdraws_a_match_at_a_rising_threshold(context):
    state, group = replace(context, synthetic_detector=lambda _: 1.0), Group(settings={"synthetic_speech": "refuse"})
    check = SyntheticSpeechCheck(state)
    first, second = (check.check_later_speech(group, MATCH, make_utterance(1, 15)) for _ in range(2))
    assert (summarize_result(dict(first)), second.decision) == (REFUSED, "match")


@pytest.mark.parametrize(
    ("body", "input_shape", "expected_message"),
    [
        ("y = ReduceMean<axes = [1]>(x)", "1, 64600", "invalid dimensions"),
        ("y = Identity(x)", "1, N", "expected one value"),
        ("logs = Log(x) y = ReduceMean<axes = [1]>(logs)", "1, N", "expected finite values"),
    ],
)
def test_an_unusable_onnx_file_is_rejected(tmp_path, body, input_shape, expected_message):
    with pytest.raises(StartupError, match=f"(?s)EARMARK_SYNTHETIC_DETECTOR.*{expected_message}"):
        load_synthetic_detector(save_onnx_detector(tmp_path / "detector.onnx", body, input_shape))


@pytest.mark.parametrize("name", ["corrupt.onnx", "corrupt.safetensors", "absent.onnx"])
def test_an_unreadable_file_stops_the_start_up(context, tmp_path, name):
    if name.startswith("corrupt"):
        (tmp_path / name).write_text("not a model")
    with pytest.raises(StartupError, match=f"{name} is not a usable detector"):
        create_app_state(context.settings.model_copy(update={"synthetic_detector": tmp_path / name}))


def test_trained_weights_are_loaded(tmp_path, voices):
    detector, path = load_builtin_detector(), tmp_path / "detector.safetensors"
    arrays = replace(detector, logit_thresholds=detector.logit_thresholds + 2).to_arrays()
    save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, path)
    speech = decode_audio(voices["alto"][0].read_bytes()).get_utterance().samples[: 2 * RATE_HZ]
    assert load_synthetic_detector(path)(speech) == pytest.approx(detector.score_speech(speech) - 2, abs=1e-3)
