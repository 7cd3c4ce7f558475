"""Which calls are retained, and which enrollments stay in a case, in process and on the example voices."""

import uuid
from dataclasses import replace

import pytest

from earmark.access.principals import Principal
from earmark.audio.decode import decode_audio
from earmark.enrollment.enroll import enroll_speaker
from earmark.enrollment.speakers import describe_speaker, erase_recording
from earmark.fraud import cases
from earmark.fraud.enrolled_voiceprints import refresh_enrolled_voiceprints
from earmark.fraud.voiceprints import compute_voiceprint, get_extractor, read_group_network
from earmark.groups.service import configure_group, delete_group, read_group
from earmark.pipeline.checks import RecognitionPipeline, RecognitionRequest
from earmark.pipeline.uploads import decide_with_engine
from earmark.schemas.groups import GroupSettings
from earmark.schemas.recognition import EngineQuery
from earmark.schemas.speakers import EnrollQuery
from earmark.training.job import train_group
from tests.harness.failed_calls import link_all_voiceprints, store_failed_calls

ADMIN = Principal()


def read_utterance(path):
    return decode_audio(path.read_bytes()).get_utterance()


@pytest.fixture(scope="module")
def group_name(context, voices):
    """A group that only flags replays and clones, in which "ana" is the baritone."""
    name = uuid.uuid4().hex
    settings = GroupSettings(classifiers=[], failed_call_days=30, replays="flag", synthetic_speech="flag")
    configure_group(context, ADMIN, name, settings)
    waveforms = [decode_audio(path.read_bytes()) for path in voices["baritone"]]
    enroll_speaker(context, ADMIN, name, "ana", waveforms, EnrollQuery())
    train_group(context, read_group(context, name).id)
    yield name
    delete_group(context, ADMIN, name)


@pytest.mark.parametrize("flag", ["replay", "synthetic"])
def test_flagged_call_is_not_retained(context, group_name, voices, flag):
    def is_retained(path, *, is_clone=False):
        state = replace(context, synthetic_detector=lambda _: 1.0 if is_clone else -1.0)
        query, utterance = EngineQuery(), read_utterance(path)
        pipeline = RecognitionPipeline(state, RecognitionRequest(ADMIN, group_name, query, "verify", "ana"))
        group, snapshot, claimed_index = pipeline.load_models()
        result = decide_with_engine(query, group, snapshot, utterance, claimed_index)
        rejection = result.model_copy(update={"decision": "unknown", "reason": None, "speaker": None})
        result = pipeline.finalize_result(pipeline.run_fraud_checks(group, rejection, utterance, snapshot.ids[0], []))
        assert (result.decision, result.reason) == ("unknown", None)  # so only the flag can prevent the retention
        return result.id in [call.answer_id for call in cases.list_failed_calls(state, group_name, None, 9, None).calls]

    if flag == "replay":
        assert [is_retained(voices["baritone"][-1]), is_retained(voices["mezzo"][0])] == [False, True]
    else:
        assert [is_retained(voices["mezzo"][1], is_clone=is_clone) for is_clone in (True, False)] == [False, True]


@pytest.mark.parametrize(("decision", "reason"), [("inconclusive", "more_speech"), ("unknown", None)])
def test_replaced_live_claim_is_retained_only_if_it_was_rejected(context, group_name, voices, decision, reason):
    query, utterance = EngineQuery(), read_utterance(voices["mezzo"][2 if reason else 3])
    state = replace(context, synthetic_detector=lambda _: -1.0)
    pipeline = RecognitionPipeline(state, RecognitionRequest(ADMIN, group_name, query, "verify", "ana"))
    group, snapshot, claimed_index = pipeline.load_models()
    result = decide_with_engine(query, group, snapshot, utterance, claimed_index)
    result = result.model_copy(update={"decision": decision, "reason": reason, "speaker": None})
    result = pipeline.run_fraud_checks(group, result, utterance, snapshot.ids[0], [])
    result = pipeline.finalize_result(result, is_final=False)
    pipeline.change_request(query, "ben")
    answer_ids = [call.answer_id for call in cases.list_failed_calls(state, group_name, None, 9, None).calls]
    assert (result.id in answer_ids) == (decision == "unknown")


def test_erasure_of_a_recording_keeps_an_enrollment_in_its_case_only_if_the_voice_remains(context, group_name, voices):
    with context.database.read() as session:
        network = read_group_network(session, read_group(context, group_name))

    def store_voiceprint(speaker_name, path, **values):
        voiceprint = compute_voiceprint(read_utterance(path), get_extractor(context, network))
        (row_id,) = store_failed_calls(context, group_name, network, [(speaker_name, voiceprint, 10.0)], **values)
        link_all_voiceprints(context)
        return row_id

    def list_cases():
        return [(case.id, case.status) for case in cases.list_cases(context, group_name, None, "ana", 9, None).cases]

    def erase_first_recording():
        recording_id = describe_speaker(context, group_name, "ana").recordings[0].id
        erase_recording(context, ADMIN, group_name, "ana", recording_id)
        refresh_enrolled_voiceprints(context)

    # The voiceprint is the alto's, as if the recording that is erased had been hers.
    store_voiceprint("ana", voices["alto"][0], source="enrollment", expires_at=None)
    store_voiceprint("ben", voices["alto"][0])
    assert len(list_cases()) == 1
    erase_first_recording()
    link_all_voiceprints(context)
    assert list_cases() == []

    store_voiceprint("cho", voices["baritone"][-1])
    ((case_id, _),) = list_cases()
    cases.set_case_status(context, ADMIN, group_name, case_id, "confirmed")
    erase_first_recording()
    assert list_cases() == [(case_id, "confirmed")]
