"""What the API reports for a review: uploaders, confirmed flags, and speakers found by name."""

import pytest

from earmark.base.search import fold_text
from earmark.db.tables.speakers import Speaker
from earmark.groups.service import lock_or_create_group
from tests.harness.deployment import open_app_state


def test_an_admin_sees_the_uploader_and_confirmation_clears_the_flag(group, new_key_client, voices):
    key_group = group.with_client(new_key_client("enrol", name="ivr"))
    (enrolled,) = group.enroll_speaker("ana", voices["alto"][0])["recordings"]
    assert enrolled["uploader"] is None  # a live call's peer receives this result
    (original,) = group.get("/speakers/ana")["recordings"]
    assert (original["uploader"], original["uploader_type"]) == ("admin", "admin")
    key_group.enroll_speaker("ana", voices["baritone"][0], reference="call-7")
    assert [recording["uploader"] for recording in key_group.get("/speakers/ana")["recordings"]] == [None, None]

    (held,) = group.get("/held-recordings")["recordings"]
    assert (held["uploader"], held["uploader_type"], held["reference"]) == ("ivr", "key", "call-7")
    assert ("unlike_speaker" in held["flags"], held["confirmed_flags"]) == (True, [])
    for _ in range(2):
        confirmed = group.post(f"/speakers/ana/recordings/{held['id']}/confirm").json()
        assert (confirmed["held"], confirmed["flags"], confirmed["confirmed_flags"]) == (False, [], held["flags"])
    assert group.get("/speakers/ana", fit_models=False)["recordings"][1] == confirmed


def test_search_ignores_case_and_accents(group, service):
    names = ["Émile", "Łukasz Søren", "Straße", "ДМИТРИЙ", "100%"]
    state = open_app_state(service)
    with state.database.write() as session:
        group_id = lock_or_create_group(session, group.name).id
        session.add_all(Speaker(group_id=group_id, name=name, revision=0) for name in names)
    state.database.dispose_engines()
    for text, name in zip(["emile", "lukasz SORen", "STRASSE", "дмитрий", "%"], names, strict=True):
        assert [speaker["speaker"] for speaker in group.get("/speakers", search=text)["speakers"]] == [name]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("E\u0301mile", "emile"), ("İPEK", "ipek"), ("Nguyễn Đức", "nguyen duc"), ("O\u2019Neil", "o'neil")],
)
def test_fold_text(text, expected):
    assert fold_text(text) == expected
