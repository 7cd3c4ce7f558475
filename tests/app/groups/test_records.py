"""Filters, paging, marks, the summary and the CSV export of decision records, in this process."""

import csv
import io
import json
import uuid
import zipfile
from datetime import timedelta

import pytest
from sqlalchemy import insert, select, update

from earmark.access.keys import create_key, revoke_key
from earmark.access.principals import Principal
from earmark.backup.archive import read_archive
from earmark.backup.export import export_deployment
from earmark.backup.key_rotation import rotate_encryption_key
from earmark.backup.restore import import_deployment
from earmark.backup.subject_export import export_speaker
from earmark.base.clock import get_utc_now
from earmark.base.errors import ApiError
from earmark.base.settings import Settings
from earmark.db.migration import run_migrations
from earmark.db.tables.fraud import ListedVoiceprint
from earmark.db.tables.groups import Group
from earmark.db.tables.privacy import AuditEvent, DecisionRecord, WatchlistHit
from earmark.db.tables.speakers import Speaker
from earmark.encryption.cipher import initialize_cipher
from earmark.encryption.operator_keys import load_master_keys
from earmark.enrollment.speakers import erase_speaker
from earmark.fraud.listed_voices import erase_listed_voice
from earmark.groups import record_export, record_filters
from earmark.groups.record_marks import set_mark
from earmark.groups.record_queries import list_records, read_record
from earmark.groups.record_summary import summarize_records
from earmark.groups.records import flush_decision_records, record_decision
from earmark.groups.service import lock_or_create_group
from earmark.schemas.access import KeyRequest
from earmark.schemas.recognition import Answer, Candidate, Watched
from earmark.schemas.records import RecordFilter, RecordPageQuery
from earmark.state.app_state import AppState, open_database

ADMIN = Principal()


class RecordedGroup:
    """A group whose speakers have no recordings, and whose decisions are given."""

    def __init__(self, state, *speaker_names):
        self.state, self.name = state, uuid.uuid4().hex
        with state.database.write() as session:
            group = lock_or_create_group(session, self.name)
            self.id, group.n_speakers = group.id, len(speaker_names)
            session.add_all(Speaker(group_id=group.id, name=name, revision=0) for name in speaker_names)

    def add_record(self, operation="verify", claim=None, reference=None, previous_id=None, **fields):
        candidate = Candidate(speaker="ana", score=-1.5, probability=0.25, score_threshold=2.5)
        defaults = {"decision": "unknown", "reason": None, "speaker": None, "candidates": [candidate]}
        defaults |= {"engine": "e", "model": "m", "revision": 1, "speech_seconds": 3}
        result = Answer(**defaults | fields, false_match_rate=0.01, lowest_supported_rate=0.01)
        options = {"reference": reference, "claimed_speaker": claim, "previous_id": previous_id}
        record_decision(self.state, ADMIN, self.name, result, operation=operation, **options)
        return result.id

    def read_record(self, record_id, principal=ADMIN):
        return read_record(self.state, principal, self.name, record_id)

    def list_page(self, **query):
        return list_records(self.state, ADMIN, self.name, RecordPageQuery(**query))

    def list_ids(self, **query):
        return [record.id for record in reversed(self.list_page(**query).answers)]

    def set_mark(self, record_id, mark, principal=ADMIN):
        return set_mark(self.state, principal, self.name, record_id, mark)

    def get_summary(self, **filters):
        return summarize_records(self.state, self.name, RecordFilter(**filters))

    def export_rows(self, **filters):
        content = b"".join(record_export.export_records(self.state, ADMIN, self.name, RecordFilter(**filters)))
        return list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"), newline="")))

    def export_tables(self, speaker_name):
        archive = zipfile.ZipFile(io.BytesIO(b"".join(export_speaker(self.state, ADMIN, self.name, speaker_name))))
        return json.loads(archive.read("data.json"))["tables"]


@pytest.fixture
def group(context):
    return RecordedGroup(context, "ana", "ben")


@pytest.fixture
def record_ids(group):
    hit, clear = (Watched(watchlist="fraudsters", status=status) for status in ("hit", "clear"))
    ids = [
        group.add_record(claim="ana", decision="match", speaker="ana", replay=False, watchlists=[clear]),
        group.add_record(claim="ana", reason="replay", replay=True, reference="call-1"),
        group.add_record(claim="ben", watchlists=[hit]),
        group.add_record("identify", decision="match", speaker="ben", synthetic=True),
        group.add_record("stream", claim="ben", decision="inconclusive", reason="more_speech"),
    ]
    ids.append(group.add_record("stream", claim="ben", decision="match", speaker="ben", previous_id=ids[4]))
    for index, mark in ((0, "fraud"), (1, "genuine"), (2, "fraud")):
        group.set_mark(ids[index], mark)
    return ids


def test_each_filter_selects_its_records_in_the_list_and_the_export(group, record_ids):
    RecordedGroup(group.state, "ana").add_record(claim="ana", reference="call-1")
    boundary = group.read_record(record_ids[2]).at.isoformat()
    for filters, expected_indices in [
        ({}, range(6)),
        ({"since": boundary}, [2, 3, 4, 5]),
        ({"until": boundary}, [0, 1]),
        ({"operation": "stream"}, [4, 5]),
        ({"verification": False}, [3]),
        ({"decision": "match", "verification": True}, [0, 5]),
        ({"reason": "replay"}, [1]),
        ({"speaker": "ana"}, [0, 1]),
        ({"speaker": "absent"}, []),
        ({"reference": "call-1"}, [1]),
        ({"watchlist_hit": True}, [2]),
        ({"watchlist_hit": False}, [0, 1, 3, 4, 5]),
        ({"replay": True}, [1]),
        ({"synthetic": True}, [3]),
        ({"mark": "fraud"}, [0, 2]),
        ({"mark": "none"}, [3, 4, 5]),
        ({"superseded": True}, [4]),
    ]:
        expected = [record_ids[index] for index in expected_indices]
        assert group.list_ids(**filters) == expected, filters
        assert [uuid.UUID(row["id"]) for row in reversed(group.export_rows(**filters))] == expected, filters


def test_summary_counts_a_live_call_once_and_finds_confirmed_errors(group, record_ids):
    summary = group.get_summary()
    assert summary.total.model_dump() == {
        "answers": 5, "decisions": {"match": 3, "unknown": 2, "inconclusive": 0}, "acceptance_rate": 0.6,
        "reasons": {"replay": 1}, "watchlist_hits": 1, "replays": 1, "synthetic": 1, "confirmed_fraud": 2,
        "confirmed_genuine": 1, "false_accepts": 1, "false_rejects": 1,
    }  # fmt: skip
    assert (summary.verifications.answers, summary.verifications.acceptance_rate) == (4, 0.5)
    counts = {name: counts.answers for name, counts in summary.operations.items()}
    assert counts == {"identify": 1, "stream": 1, "verify": 3}
    assert group.get_summary(until=group.read_record(record_ids[2]).at.isoformat()).total.answers == 2
    assert group.get_summary(until="2000-01-01").total.acceptance_rate is None


def test_paging_survives_equal_times_and_the_erasure_of_the_last_record_of_a_page(group):
    for name in ("ana", "ben") * 4:
        group.add_record(claim=name)
    flush_decision_records(group.state)
    with group.state.database.write() as session:
        session.execute(update(DecisionRecord).filter_by(group_id=group.id).values(at=get_utc_now()))
    records, first_page = group.list_page().answers, group.list_page(limit=3)
    assert group.list_page(after=first_page.next).answers == records[3:]
    assert group.list_page(after=records[2].id).answers == records[3:]  # the `next` of release 0.1.0

    erase_speaker(group.state, ADMIN, group.name, records[2].speaker)
    expected = [record for record in records[3:] if record.speaker != records[2].speaker]
    assert group.list_page(after=first_page.next).answers == expected != []
    assert group.list_page(after=records[2].id).answers == []
    with pytest.raises(ApiError, match="`after` must be"):
        group.list_page(after=uuid.uuid8(2**48 - 1, 0, 0))


def test_records_of_an_expired_speaker_are_hidden_before_the_erasure(group):
    _, *expected = (group.add_record(claim=name) for name in ("ana", "ben", None))
    with group.state.database.write() as session:
        session.execute(update(Speaker).filter_by(group_id=group.id, name="ana").values(expires_at=get_utc_now()))
        session.execute(update(Group).filter_by(id=group.id).values(next_expiry_at=get_utc_now()))
    assert group.list_ids() == expected
    assert group.get_summary().total.answers == 2


def test_mark_follows_a_live_call_and_is_audited(group):
    analyst = Principal(key_id=uuid.uuid4(), name="risk", scopes=frozenset({"analyst"}))
    first_id = group.add_record("stream", claim="ana")
    second_id = group.add_record("stream", claim="ana", previous_id=first_id)
    assert group.set_mark(first_id, "fraud", analyst) == group.read_record(first_id)
    last_id = group.add_record("stream", claim="ana", decision="match", speaker="ana", previous_id=second_id)
    assert (group.read_record(last_id).mark, group.read_record(last_id).marked_by) == ("fraud", analyst.key_id)
    assert group.get_summary().total.false_accepts == 1

    group.set_mark(first_id, None, analyst)
    assert group.list_ids(mark="none") == [first_id, second_id, last_id]
    with group.state.database.read() as session:
        events = session.scalars(select(AuditEvent).filter_by(key_id=analyst.key_id).order_by(AuditEvent.at))
        assert [event.action for event in events] == ["mark_answer", "unmark_answer"]
    with pytest.raises(ApiError, match="no record"):
        RecordedGroup(group.state).set_mark(first_id, "fraud")


def test_listed_speaker_is_named_only_with_access_and_until_erasure(group):
    watchlist = RecordedGroup(group.state, "mallory")
    hit = Watched(watchlist=watchlist.name, status="hit", speaker="mallory")
    record_id, anonymous_hit = group.add_record(claim="ana", watchlists=[hit]), hit.model_copy(update={"speaker": None})
    assert group.read_record(record_id).watchlists == [hit]
    assert group.read_record(record_id, Principal(groups=frozenset({group.name}))).watchlists == [anonymous_hit]

    assert [row["answer_id"] for row in watchlist.export_tables("mallory")["watchlist_hits"]] == [str(record_id)]
    customer_tables = group.export_tables("ana")
    assert (customer_tables["answer_records"][0]["watchlist_hit"], customer_tables["watchlist_hits"]) == (True, [])
    assert "mallory" not in json.dumps(customer_tables)

    unflushed_id = group.add_record(claim="ana", watchlists=[hit])
    erase_speaker(group.state, ADMIN, watchlist.name, "mallory")
    assert group.list_ids(watchlist_hit=True) == [record_id, unflushed_id]
    assert [record.watchlists for record in group.list_page().answers] == [[anonymous_hit]] * 2
    with group.state.database.read() as session:
        assert not session.scalars(select(WatchlistHit).filter_by(watchlist=watchlist.name)).all()


def test_listed_voice_is_named_until_its_erasure(group):
    watchlist = RecordedGroup(group.state)
    values = {"group_id": watchlist.id, "name": "case-1", "network": "n", "speech_seconds": 3, "embedding": b""}
    with group.state.database.write() as session:
        session.add_all(ListedVoiceprint(**values, source_id=uuid.uuid4()) for _ in range(2))
    hit = Watched(watchlist=watchlist.name, status="hit", speaker="case-1")
    record_id = group.add_record(claim="ana", watchlists=[hit])
    assert group.read_record(record_id).watchlists == [hit]
    erase_listed_voice(group.state, ADMIN, watchlist.name, "case-1")
    assert group.read_record(record_id).watchlists == [hit.model_copy(update={"speaker": None})]


def test_hits_on_a_listed_voice_are_in_its_export_and_not_in_the_customers(group):
    watchlist, record_ids = RecordedGroup(group.state), {}
    values = {"group_id": watchlist.id, "network": "n", "speech_seconds": 3, "embedding": b""}
    for name in ("case-1", "case-2"):
        with group.state.database.write() as session:
            session.add(ListedVoiceprint(**values, name=name, source_id=uuid.uuid4()))
        hit = Watched(watchlist=watchlist.name, status="hit", speaker=name)
        record_ids[name] = group.add_record(claim="ana", watchlists=[hit])
    tables = watchlist.export_tables("case-1")
    assert [row["answer_id"] for row in tables["watchlist_hits"]] == [str(record_ids["case-1"])]
    assert tables["answer_records"] == []
    customer_tables = group.export_tables("ana")
    assert (len(customer_tables["answer_records"]), customer_tables["watchlist_hits"]) == (2, [])


def test_flags_of_released_records_are_inferred(group):
    values = {"group_id": group.id, "decision": "inconclusive", "false_match_rate": 0.01, "engine": "e", "revision": 1}
    values |= {"model": "m", "speech_seconds": 3, "expires_at": get_utc_now() + timedelta(days=1)}
    rows = [
        values | {"id": uuid.uuid4(), "at": get_utc_now(), "call": operation, "reason": reason}
        for operation, reason in (("stream", "replay"), ("verify", "on_watchlist"), ("identify", "more_speech"))
    ]
    with group.state.database.write() as session:
        session.execute(insert(DecisionRecord), rows)
    actual = {record.call: (record.verification, record.watchlist_hit) for record in group.list_page().answers}
    assert actual == {"stream": (None, None), "verify": (True, True), "identify": (False, None)}
    assert group.list_ids(watchlist_hit=True) == [rows[1]["id"]]
    summary = group.get_summary()
    assert (summary.verifications.answers, summary.total.watchlist_hits, summary.total.replays) == (1, 1, 1)
    assert len(group.export_rows()) == 3


def test_export_escapes_formulas_but_not_numbers(context, monkeypatch):
    monkeypatch.setattr(record_export, "MAX_PAGE_SIZE", 3)
    group = RecordedGroup(context, "=1+1")
    escaped_texts = ['=HYPERLINK("x")', "+447700900000", "-2", "@SUM(A1)", " =1", "＝1", "'quoted"]
    plain_texts = ['a,"b";=1', "José 李", "007"]
    for text in escaped_texts + plain_texts:
        group.add_record(claim="=1+1", reference=text)
    rows = group.export_rows()[::-1]
    assert [row["reference"] for row in rows] == [f"'{text}" for text in escaped_texts] + plain_texts
    expected = {"speaker": "'=1+1", "claimed_speaker": "'=1+1", "score": "-1.5", "score_threshold": "2.5"}
    expected |= {"verification": "true", "replay": "", "snr_db": "0.0"}
    assert {column: rows[0][column] for column in expected} == expected


def test_export_stops_when_its_key_is_revoked(group):
    key = create_key(group.state, ADMIN, KeyRequest(name="risk", scopes=["analyst"]))
    chunks = record_export.export_records(group.state, Principal(key_id=key.id), group.name, RecordFilter())
    next(chunks)
    revoke_key(group.state, ADMIN, key.id)
    with pytest.raises(ApiError, match="valid API key"):
        next(chunks)


def test_records_marks_and_hits_survive_key_rotation_and_a_backup(tmp_path):
    def open_state(name):
        settings = Settings(data_dir=tmp_path / name)
        run_migrations(database := open_database(settings))
        return AppState(settings, database, initialize_cipher(settings, database), None, None)

    source, target = open_state("source"), open_state("target")
    group, watchlist = RecordedGroup(source, "ana"), RecordedGroup(source, "mallory")
    hit = Watched(watchlist=watchlist.name, status="hit", speaker="mallory")
    expected = group.set_mark(first_id := group.add_record("stream", claim="ana", watchlists=[hit]), "fraud")
    last_id = group.add_record("stream", claim="ana", watchlists=[hit], previous_id=first_id)  # still in the journal
    rotate_encryption_key(source.settings, source.database)
    export_deployment(source.settings, source.database, backup := io.BytesIO())
    items = read_archive(io.BytesIO(backup.getvalue()), load_master_keys(source.settings))
    import_deployment(target.settings, target.database, items, replace=False)

    group.state = target
    last_record, first_record = group.list_page().answers
    assert first_record == expected.model_copy(update={"superseded_by": last_id})
    assert (last_record.mark, last_record.watchlists) == ("fraud", [hit])
    for state in (source, target):
        state.database.dispose_engines()


@pytest.mark.parametrize("max_inlined_ids", [1, 1000])
def test_search_matches_part_of_a_name_in_any_case_or_accents(context, monkeypatch, max_inlined_ids):
    monkeypatch.setattr(record_filters, "MAX_INLINED_IDS", max_inlined_ids)
    group = RecordedGroup(context, "Émile", "emilia", "ben")
    *expected, _ = (group.add_record(claim=name) for name in ("Émile", "emilia", "ben"))
    assert group.list_ids(search="EMIL") == expected
    assert group.list_ids(search="%") == []


def test_record_names_who_requested_and_who_marked_it(group):
    key = create_key(group.state, ADMIN, KeyRequest(name="risk", scopes=["analyst"]))
    record = group.set_mark(group.add_record(), "fraud", Principal(key.id, key.name))
    assert (record.actor, record.actor_type) == ("admin", "admin")
    assert (record.marked_by_name, record.marked_by_type) == ("risk", "key")
    assert group.read_record(group.add_record("stream")).actor is None
