"""The audit log's changes, actors and search, and the search of opt-outs, in this process."""

import uuid

import pytest

from earmark.access.audit import EXPIRY_PRINCIPAL, commit_audit_event
from earmark.access.keys import create_key, get_principal, revoke_key
from earmark.access.principals import Principal
from earmark.api.routes.privacy import list_opt_outs
from earmark.db.tables.access import ApiKey
from earmark.db.tables.speakers import Speaker
from earmark.enrollment.speakers import erase_speaker
from earmark.groups.history import read_audit_events
from earmark.groups.service import configure_group, lock_or_create_group
from earmark.schemas.access import KeyRequest
from earmark.schemas.groups import GroupSettings
from earmark.schemas.privacy import EventQuery
from earmark.training.opt_outs import opt_out_speaker

ADMIN = Principal()


@pytest.fixture
def group_name():
    return uuid.uuid4().hex


@pytest.fixture
def list_events(context):
    return lambda **query: read_audit_events(context, EventQuery(**query)).events


def test_changed_settings_have_old_and_new_values(context, group_name, list_events):
    configure_group(context, ADMIN, group_name, GroupSettings())
    configure_group(context, ADMIN, group_name, GroupSettings(false_match_rate=0.05, replays="refuse", classifiers=[]))
    change, creation = list_events(group=group_name)
    assert (creation.action, creation.changes) == ("create_group", {})
    assert change.model_dump()["changes"] == {
        "false_match_rate": {"old": 0.01, "new": 0.05},
        "classifiers": {"old": ["advqsi:mfcc", "advqsi:lar"], "new": []},
    }


@pytest.mark.parametrize("name", ["admin", "(expiry)", "Ana <ana@example.com>"])
def test_stored_key_is_a_key_whatever_its_name(context, group_name, list_events, name):
    with context.database.write() as session:  # release 0.1.0 accepted these names
        session.add(key := ApiKey(hashed=group_name, name=name, scopes=["admin"], scores=True))
    for principal in (ADMIN, EXPIRY_PRINCIPAL, get_principal(context, key.id)):
        commit_audit_event(context, principal, "export_answers", group_name)
    assert [event.actor_type for event in list_events(group=group_name)] == ["key", "system", "admin"]


def test_key_events_name_the_key(context, list_events):
    name = f"Télévente {(suffix := uuid.uuid4().hex)}"
    revoke_key(context, ADMIN, create_key(context, ADMIN, KeyRequest(name=name, scopes=["identify"])).id)
    events = list_events(search=f"TELEVENTE {suffix}")
    assert [(event.action, event.target.name) for event in events] == [("revoke_key", name), ("create_key", name)]


def test_search_matches_part_of_an_enrolled_name_and_all_of_an_erased_one(context, group_name, list_events):
    name = f"Émile {(suffix := uuid.uuid4().hex)}"
    with context.database.write() as session:
        group = lock_or_create_group(session, group_name)
        session.add_all(Speaker(group_id=group.id, name=each, revision=0) for each in (name, "ben"))
        group.n_speakers = 2
    for speaker_name in (name, "ben"):
        commit_audit_event(context, ADMIN, "lift_throttle", group_name, speaker_name)
    assert [event.speaker for event in list_events(search=f"EMILE {suffix[:8]}")] == [name]
    assert len(list_events(search=group_name.upper()[:20])) == 2

    erase_speaker(context, ADMIN, group_name, name)
    assert list_events(search=f"emile {suffix}") == []
    assert [event.action for event in list_events(search=name)] == ["erase_speaker", "lift_throttle"]


def test_opt_out_search_is_paged_and_ignores_case_and_accents(context, group_name):
    for name in ("Émile", "Emilia", "ben", "EMIL"):
        opt_out_speaker(context, ADMIN, group_name, name)
    first_page = list_opt_outs(context, ADMIN, group_name, limit=2, search="emil")
    second_page = list_opt_outs(context, ADMIN, group_name, limit=2, after=first_page.next, search="emil")
    assert sorted(each.speaker for each in first_page.opt_outs + second_page.opt_outs) == ["EMIL", "Emilia", "Émile"]
    assert second_page.next is None
