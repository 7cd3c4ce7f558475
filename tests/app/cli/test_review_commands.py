"""`earmark configure`, `held` and `undo-updates`, against a running service."""

import json
import sys
import uuid

import pytest
from sqlalchemy import update
from typer.testing import CliRunner

from earmark.audio.decode import decode_audio
from earmark.cli.review_commands import commands
from earmark.db.tables.speakers import Recording
from earmark.groups.recording_flags import UPDATE_FLAG
from tests.harness.deployment import open_app_state


@pytest.fixture
def run_command(service, group):
    def run_and_get_output(*arguments):
        options = ["--group", group.name, "--url", service.url, "--key", service.key]
        result = CliRunner().invoke(commands, [*map(str, arguments), *options], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    yield run_and_get_output
    group.delete()


def list_recording_ids(group, speaker):
    return [recording["id"] for recording in group.get(f"/speakers/{speaker}")["recordings"]]


def test_configure_changes_only_the_given_settings(run_command, group):
    names = ("require_consent", "min_speech_seconds", "update_voiceprints")
    printed = json.loads(run_command("configure", "--require-consent", "--update-voiceprints"))
    assert printed == group.get()
    run_command("configure", "--no-require-consent", "--min-speech-seconds", 0)
    assert [group.get()[name] for name in (*names, "classifiers")] == [False, 0, True, []]


def test_held_recordings_are_listed_downloaded_confirmed_and_erased(run_command, group, voices, tmp_path):
    enrolled = group.enroll_speaker("ana", voices["alto"][0], voices["baritone"][0], reference=["own", "[other]"])
    own, other = enrolled["recordings"]
    assert f"{other['id']}  ana: {other['speech_seconds']:.1f} s, [other]" in run_command("held", "list")

    run_command("held", "download", "ana", own["id"], path := tmp_path / "own.flac")
    assert decode_audio(path.read_bytes()).get_utterance().seconds == pytest.approx(own["speech_seconds"], abs=0.2)
    assert sys.platform == "win32" or path.stat().st_mode & 0o777 == 0o600

    run_command("held", "confirm", "ana", own["id"])
    assert json.loads(run_command("held", "list", "--json"))["id"] == other["id"]
    run_command("held", "erase", "ana", other["id"])
    assert (run_command("held", "list"), list_recording_ids(group, "ana")) == ("", [own["id"]])


def test_undo_updates_selects_by_speaker_and_time(run_command, service, group, voices):
    names = ("alto", "baritone")
    for name in names:
        group.enroll_speaker(name, *voices[name][:2])
    original_ids, update_ids = zip(*(list_recording_ids(group, name) for name in names), strict=True)
    database = open_app_state(service).database
    with database.write() as session:
        is_update = Recording.id.in_(map(uuid.UUID, update_ids))
        session.execute(update(Recording).where(is_update).values(flags=[UPDATE_FLAG]))
    database.dispose_engines()

    assert run_command("undo-updates", "--since", "2100-01-31") == "Erased 0 updates.\n"
    assert run_command("undo-updates", "--speaker", "alto", "--since", "2000-01-31") == "Erased 1 update.\n"
    assert len(list_recording_ids(group, "baritone")) == 2
    assert run_command("undo-updates") == "Erased 1 update.\n"
    assert [list_recording_ids(group, name) for name in names] == [[recording_id] for recording_id in original_ids]
