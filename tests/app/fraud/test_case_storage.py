"""Linking, expiry, erasure and backup of retained voiceprints, in process and on synthetic embeddings."""

import io
import json
import uuid
import zipfile
from datetime import timedelta

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from sqlalchemy import func, select, update

from earmark.access.principals import Principal
from earmark.audio.decode import decode_audio
from earmark.backup.archive import read_archive
from earmark.backup.export import export_deployment
from earmark.backup.key_rotation import rotate_encryption_key
from earmark.backup.restore import import_deployment
from earmark.backup.subject_export import export_speaker
from earmark.base.clock import get_utc_now
from earmark.base.errors import ApiError
from earmark.base.settings import Settings
from earmark.db.migration import run_migrations
from earmark.db.queries import require_group
from earmark.db.tables.fraud import FraudCase, ListedVoiceprint, RetainedVoiceprint
from earmark.db.tables.speakers import Recording
from earmark.db.tables.streaming import WebhookDelivery
from earmark.encryption.cipher import KEY_VERSION_SLICE
from earmark.encryption.operator_keys import load_master_keys
from earmark.engines.builtin import BUNDLED_WEIGHTS_PATH
from earmark.engines.networks import ExtractorRegistry
from earmark.enrollment.speakers import erase_recording, erase_speaker
from earmark.fraud import cases, listed_voices
from earmark.fraud.case_retention import purge_case_data
from earmark.fraud.voice_search import search_by_audio, search_by_call
from earmark.fraud.voiceprints import compute_voiceprint, get_extractor
from earmark.fraud.watchlists import check_watchlists
from earmark.groups.service import configure_group, delete_group, read_group
from earmark.schemas.cases import ListingRequest, SearchOptions
from earmark.schemas.groups import GroupSettings
from earmark.state.app_state import AppState, create_app_state, open_database
from earmark.streaming.webhooks import set_webhook
from earmark.training.erasure import register_erasure
from earmark.training.opt_outs import opt_out_speaker
from earmark.worker.retention import purge_expired_rows
from earmark_core.arrays import l2_normalize
from earmark_core.decision.screening import ScreeningTest
from tests.harness.failed_calls import link_all_voiceprints, store_failed_calls

ADMIN, NETWORK = Principal(), "neural:test"
VOICES = l2_normalize(np.random.default_rng(0).normal(size=(300, 192)))


class CaseGroup:
    """A new group with a watchlist. Voice `i` is `VOICES[i]`."""

    def __init__(self, state):
        self.state, self.name, self.watchlist = state, uuid.uuid4().hex, uuid.uuid4().hex
        configure_group(state, ADMIN, self.watchlist, GroupSettings())
        self.put_settings(failed_call_days=30, watchlists=[self.watchlist])

    def put_settings(self, **settings):
        configure_group(self.state, ADMIN, self.name, GroupSettings(**settings))

    def add_calls(self, voice, *speakers, network=NETWORK, **values):
        voiceprint = VOICES[voice] if isinstance(voice, int) else voice
        calls = [(speaker, voiceprint, 10.0) for speaker in speakers]
        call_ids = store_failed_calls(self.state, self.name, network, calls, **values)
        link_all_voiceprints(self.state)
        return call_ids

    def list_cases(self, **filters):
        arguments = {"status": None, "speaker": None, "limit": 100, "after": None} | filters
        return cases.list_cases(self.state, self.name, **arguments).cases

    def list_accounts_by_case(self):
        details = [cases.read_case(self.state, self.name, case.id) for case in self.list_cases()]
        return sorted(sorted(voiceprint.speaker for voiceprint in case.voiceprints) for case in details)

    def add_call_to_watchlist(self, call_id, name, **request):
        request = ListingRequest(name=name, **request)
        return listed_voices.add_call_to_watchlist(self.state, ADMIN, self.name, call_id, request)

    def list_listed_names(self):
        return [voice.name for voice in listed_voices.read_listed_voices(self.state, self.watchlist, 100, None).voices]

    def search_speakers(self, call_id):
        result = search_by_call(self.state, ADMIN, self.name, call_id, SearchOptions())
        return sorted(match.speaker for match in result.matches)

    def count_rows(self, table):
        group_ids = [read_group(self.state, name).id for name in (self.name, self.watchlist)]
        with self.state.database.read() as session:
            return session.scalar(select(func.count()).where(table.group_id.in_(group_ids)))


@pytest.fixture
def group(context):
    yield (group := CaseGroup(context))
    for name in (group.name, group.watchlist):
        delete_group(context, ADMIN, name)


@pytest.fixture
def private_state(database, tmp_path):
    """A deployment of its own, with a generated key on SQLite."""
    settings = Settings(
        data_dir=tmp_path,
        database_url=database and database.create_database(),
        encryption_key=database and "k" * 43,
        embedding_model="none",
    )
    run_migrations(migration_database := open_database(settings))
    migration_database.dispose_engines()
    yield (state := create_app_state(settings))
    state.database.dispose_engines()


def test_case_needs_one_voice_on_two_accounts(group):
    store_failed_calls(group.state, group.name, NETWORK, [(f"s{i}", VOICES[i], 10.0) for i in range(10, 300)])
    group.add_calls(0, "ana", "ana", "ana")
    group.add_calls(1, "ben")
    group.add_calls(1, "cho", network="neural:other")
    assert group.list_cases() == []
    group.add_calls(1, "dan")
    group.add_calls(0, "eve")
    assert group.list_accounts_by_case() == [["ana", "ana", "ana", "eve"], ["ben", "dan"]]
    assert [(case.accounts, case.calls) for case in group.list_cases(speaker="eve")] == [(2, 4)]


def test_searched_voiceprints_are_not_searched_again(group):
    group.add_calls(0, "ana", "ben", search_due_at=None)
    group.add_calls(1, "cho")
    assert group.list_cases() == []
    group.add_calls(0, "dan")
    assert group.list_accounts_by_case() == [["ana", "ben", "dan"]]


def test_weak_link_needs_a_third_account(group):
    calls = [
        np.sqrt(0.755) * np.eye(192)[0] + np.sqrt(0.245) * np.eye(192)[index] for index in (1, 2, 3)
    ]  # cosine 0.755
    group.add_calls(calls[0], "ana")
    group.add_calls(calls[1], "ben")
    assert group.list_cases() == []
    group.add_calls(calls[2], "cho")
    assert group.list_accounts_by_case() == [["ana", "ben", "cho"]]


def test_call_that_links_two_cases_merges_them_and_reports_it(group):
    set_webhook(group.state, ADMIN, group.name, "http://127.0.0.1/never-sent")  # `context` has no worker
    first_voice, second_voice = (l2_normalize(VOICES[0] + sign * 0.49 * VOICES[1]) for sign in (1, -1))
    group.add_calls(first_voice, "ana", "ben")
    group.add_calls(second_voice, "cho", "dan")
    newer, older = group.list_cases()
    cases.set_case_status(group.state, ADMIN, group.name, newer.id, "confirmed")
    group.add_calls(0, "eve")
    assert [(case.id, case.status, case.accounts) for case in group.list_cases()] == [(older.id, "confirmed", 5)]
    with group.state.database.read() as session:
        deliveries = session.scalars(select(WebhookDelivery).filter_by(case_id=older.id).order_by("created_at")).all()
    bodies = [json.loads(group.state.cipher.decrypt_value(each.body, each.group_id)) for each in deliveries]
    assert [(body["type"], body["data"]["accounts"], body["merged_cases"]) for body in bodies] == [
        ("case.opened", 2, []),
        ("case.updated", 5, [str(newer.id)]),
    ]


def test_dismissed_case_reopens_only_for_a_further_account(group):
    group.add_calls(0, "ana", "ben")
    cases.set_case_status(group.state, ADMIN, group.name, group.list_cases()[0].id, "dismissed")
    group.add_calls(0, "ben")
    assert group.list_cases(status="open") == []
    group.add_calls(0, "cho")
    assert len(group.list_cases(status="open")) == 1


def test_page_cursor_survives_the_erasure_of_its_row(group):
    call_ids = [group.add_calls(voice, "ana")[0] for voice in range(3)]
    first_page = cases.list_failed_calls(group.state, group.name, None, 1, None)
    cases.erase_failed_call(group.state, ADMIN, group.name, first_page.calls[0].id)
    second_page = cases.list_failed_calls(group.state, group.name, None, 2, first_page.next)
    assert ([call.id for call in second_page.calls], second_page.next) == (call_ids[1::-1], None)


def test_expired_call_is_hidden_at_once_and_then_deleted_with_its_case(group):
    call_ids = group.add_calls(0, "ana", "ben")
    group.add_call_to_watchlist(call_ids[1], "mallory")
    with group.state.database.write() as session:
        session.execute(update(RetainedVoiceprint).filter_by(id=call_ids[1]).values(expires_at=get_utc_now()))
    assert (group.list_cases(), group.search_speakers(call_ids[0])) == ([], [])
    purge_expired_rows(group.state)
    purge_case_data(group.state)
    assert [group.count_rows(table) for table in (RetainedVoiceprint, FraudCase, ListedVoiceprint)] == [1, 0, 1]


def test_lowered_retention_applies_to_stored_calls(group):
    group.add_calls(0, "ana", created_at=get_utc_now() - timedelta(days=8))
    group.add_calls(0, "ben")
    counts = []
    for days in (9, 7, 0):
        group.put_settings(failed_call_days=days)
        purge_case_data(group.state)
        counts.append((group.count_rows(RetainedVoiceprint), group.count_rows(FraudCase)))
    assert counts == [(2, 1), (1, 0), (0, 0)]


def test_erasure_and_opt_out_reach_calls_and_listed_voices(group):
    call_ids = group.add_calls(0, "ana", "ben", "cho", "dan")
    group.add_calls(0, "eve", source="enrollment", expires_at=None)
    request = ListingRequest(name="mallory")
    listed_voices.add_case_to_watchlist(group.state, ADMIN, group.name, group.list_cases()[0].id, request)
    assert group.search_speakers(call_ids[0]) == ["ben", "cho", "dan", "eve"]
    erase_speaker(group.state, ADMIN, group.name, "eve")
    opt_out_speaker(group.state, ADMIN, group.name, "ben")
    cases.erase_failed_call(group.state, ADMIN, group.name, call_ids[2])
    assert group.search_speakers(call_ids[0]) == ["dan"]
    # The listed copy of the call that claimed "ben" is the fraudster's voice, and stays.
    assert (group.count_rows(RetainedVoiceprint), group.count_rows(ListedVoiceprint)) == (2, 3)
    opt_out_speaker(group.state, ADMIN, group.watchlist, "mallory")
    assert group.count_rows(ListedVoiceprint) == 0
    with pytest.raises(ApiError, match="opted out"):
        group.add_call_to_watchlist(call_ids[0], "mallory")


def test_subject_export_has_the_accounts_calls_or_the_listed_voice(group):
    call_ids = group.add_calls(0, "ana", "ben")
    group.add_call_to_watchlist(call_ids[0], "mallory")
    group.add_call_to_watchlist(call_ids[1], "other")

    def read_export(*subject):
        archive = zipfile.ZipFile(io.BytesIO(b"".join(export_speaker(group.state, ADMIN, *subject))))
        tables = json.loads(archive.read("data.json"))["tables"]
        return archive, tables["retained_voiceprints"], tables["listed_voiceprints"]

    archive, (call,), listed = read_export(group.name, "ana")
    assert (call["id"], "embedding" in call, listed, archive.namelist()) == (str(call_ids[0]), False, [], ["data.json"])
    archive, calls, (voice,) = read_export(group.watchlist, "mallory")
    assert calls == []
    np.testing.assert_allclose(np.frombuffer(archive.read(voice["embedding"]), "<f2"), VOICES[0], atol=1e-3)


def test_erased_recording_clears_the_voiceprint_but_keeps_the_case(group):
    (call_id,) = group.add_calls(0, "ana")
    (enrollment_id,) = group.add_calls(0, "ben", source="enrollment", expires_at=None)
    with group.state.database.write() as session:
        speaker_id = session.get(RetainedVoiceprint, enrollment_id).speaker_id
        quality = {"seconds": 9, "speech_seconds": 9, "snr_db": 30, "clipping": 0, "flags": []}
        session.add(Recording(speaker_id=speaker_id, digest=b"remaining", audio=b"", held=False, **quality))
        register_erasure(session, require_group(session, group.name, lock=True), [speaker_id])
    purge_case_data(group.state)
    (case,) = group.list_cases()
    voice = listed_voices.add_case_to_watchlist(group.state, ADMIN, group.name, case.id, ListingRequest())
    assert (voice.voiceprints, group.search_speakers(call_id)) == (1, [])


@pytest.mark.parametrize(("upload_offset_days", "expected_count"), [(-1, 1), (1, 2)])
def test_erased_recording_removes_only_the_copies_listed_after_it(group, upload_offset_days, expected_count):
    group.add_calls(0, "ana")
    (enrollment_id,) = group.add_calls(0, "ben", source="enrollment", expires_at=None)
    listed_voices.add_case_to_watchlist(group.state, ADMIN, group.name, group.list_cases()[0].id, ListingRequest())
    with group.state.database.write() as session:
        speaker_id = session.get(RetainedVoiceprint, enrollment_id).speaker_id
        quality = {"seconds": 9, "speech_seconds": 9, "snr_db": 30, "clipping": 0, "flags": []}
        created_at = get_utc_now() + timedelta(days=upload_offset_days)
        recording = Recording(
            speaker_id=speaker_id, digest=b"", audio=b"", held=False, created_at=created_at, **quality
        )
        session.add(recording)
    erase_recording(group.state, ADMIN, group.name, "ben", recording.id)
    assert group.count_rows(ListedVoiceprint) == expected_count


def test_listing_again_adds_voiceprints_and_only_extends_the_expiry(group):
    group.add_calls(0, *(f"s{index}" for index in range(12)))
    earlier, later = (get_utc_now() + timedelta(days=days) for days in (1, 2))
    voices = [
        listed_voices.add_case_to_watchlist(
            group.state, ADMIN, group.name, group.list_cases()[0].id, ListingRequest(expires_at=expires_at)
        )
        for expires_at in (later, earlier, None)
    ]
    assert [(voice.voiceprints, voice.expires_at) for voice in voices] == [(10, later), (12, later), (12, None)]


def test_import_restores_cases_without_later_erasures(private_state):
    state, group = private_state, CaseGroup(private_state)
    call_ids = group.add_calls(0, "ana", "ben", "cho", "dan")
    for name in ("kept", "opted-out", "removed"):
        group.add_call_to_watchlist(call_ids[0], name)
    export_deployment(state.settings, state.database, file := io.BytesIO())
    cases.erase_failed_call(state, ADMIN, group.name, call_ids[2])
    erase_speaker(state, ADMIN, group.name, "dan")
    listed_voices.erase_listed_voice(state, ADMIN, group.watchlist, "removed")
    opt_out_speaker(state, ADMIN, group.watchlist, "opted-out")
    group.add_calls(0, "eve")
    file.seek(0)
    import_deployment(
        state.settings, state.database, read_archive(file, load_master_keys(state.settings)), replace=True
    )
    assert group.list_accounts_by_case() == [["ana", "ben"]]
    assert (group.search_speakers(call_ids[0]), group.list_listed_names()) == (["ben"], ["kept"])


@pytest.mark.parametrize("database", [None], ids=["sqlite"])
def test_key_rotation_encrypts_voiceprints_again(private_state):
    group = CaseGroup(private_state)
    call_ids = group.add_calls(0, "ana", "ben", search_due_at=None)
    group.add_call_to_watchlist(call_ids[0], "mallory")
    rotate_encryption_key(private_state.settings, private_state.database)
    with private_state.database.read() as session:
        ciphertexts = session.scalars(select(RetainedVoiceprint.embedding).union(select(ListedVoiceprint.embedding)))
        assert [ciphertext[KEY_VERSION_SLICE] for ciphertext in ciphertexts] == [b"\x02"] * 3
    assert group.search_speakers(call_ids[0]) == ["ben"]
    stored = b"".join(path.read_bytes() for path in private_state.settings.data_dir.glob("earmark.db*"))
    assert VOICES[0].astype("<f2").tobytes() not in stored


def test_voiceprints_of_a_replaced_network_work_while_its_copy_exists(group, voices, tmp_path):
    state = group.state
    save_file(load_file(BUNDLED_WEIGHTS_PATH), tmp_path / "replaced", metadata={"changes": "the digest"})
    network = f"builtin:{ExtractorRegistry(tmp_path).register_model('builtin', tmp_path / 'replaced')}"
    alto, baritone = (decode_audio(voices[name][0].read_bytes()).get_utterance() for name in ("alto", "baritone"))
    later_state = AppState(state.settings, state.database, state.cipher, ExtractorRegistry(tmp_path), None)
    (call_id,) = group.add_calls(compute_voiceprint(alto, get_extractor(later_state, network)), "ana", network=network)
    group.add_call_to_watchlist(call_id, "mallory")

    def screen_and_search(state, utterance):
        ((watched, _),) = check_watchlists(state, read_group(state, group.name), [ScreeningTest(utterance, 1.0)])
        result = search_by_audio(state, ADMIN, group.name, utterance, SearchOptions())
        return watched.status, watched.speaker or watched.cause, len(result.matches), result.unsearched

    assert screen_and_search(later_state, alto) == ("hit", "mallory", 1, 0)
    assert screen_and_search(later_state, baritone) == ("clear", None, 0, 0)
    assert screen_and_search(state, alto) == ("unchecked", "model_missing", 0, 1)
