from sqlalchemy import select

from earmark.access.principals import Principal
from earmark.audio.decode import decode_audio
from earmark.db.tables.groups import Group
from earmark.db.tables.speakers import Recording
from earmark.db.tables.training import ModelVersion
from earmark.enrollment.enroll import enroll_speaker
from earmark.schemas.speakers import EnrollQuery


def test_the_first_refit_holds_doubtful_recordings_but_removes_no_voiceprint(new_training_harness, voices):
    harness, recording_ids = new_training_harness(), []
    for name, count in (("alto", 3), ("baritone", 1)):
        waveforms = [decode_audio(path.read_bytes()) for path in voices[name][:count]]
        enrolled = enroll_speaker(harness.state, Principal(), harness.name, name, waveforms, EnrollQuery())
        recording_ids += [recording.id for recording in enrolled.recordings]
    harness.train_until_current()
    flags_by_recording = [
        ["noisy"],
        ["noisy", "may_have_several_voices"],
        ["unlike_rest_of_upload", "unlike_speaker"],  # confirmed by an admin
        ["may_have_several_voices"],  # the speaker's only recording
    ]
    with harness.state.database.write() as session:
        for recording_id, flags in zip(recording_ids, flags_by_recording, strict=True):
            recording = session.get(Recording, recording_id)
            recording.flags, recording.embeddings = flags, None
        version = session.get(ModelVersion, harness.group.version_id)
        version.recipe = version.recipe | {"training_version": 1}
        session.get(Group, version.group_id).increment_revision()
    harness.train_until_current()
    held_query = select(Recording.id).where(Recording.id.in_(recording_ids), Recording.held)
    assert harness.fetch_all(held_query) == [recording_ids[1]]
    assert harness.snapshot.names == ["alto", "baritone"]
