import io
import json
import uuid
import zipfile

from earmark.access.audit import compute_subject_digest
from earmark.access.principals import Principal
from earmark.backup.subject_export import export_speaker
from earmark.base.clock import get_utc_now
from earmark.db.tables.speakers import Speaker
from earmark.db.tables.streaming import LiveCall, Webhook, WebhookDelivery
from earmark.groups.service import lock_or_create_group


def test_export_omits_deliveries_that_name_an_earlier_claim_of_the_call(context):
    group_name, call_id = uuid.uuid4().hex, uuid.uuid4()
    with context.database.write() as session:
        group_id = lock_or_create_group(session, group_name).id
        session.add_all(speakers := [Speaker(group_id=group_id, name=name, revision=0) for name in ("ana", "ben")])
        session.add(Webhook(group_id=group_id, url="", secret=b"", disabled_at=get_utc_now()))
        session.flush()
        speaker_ids = {speaker.name: speaker.id for speaker in speakers}
        call_values = {"call_id": "call", "task": "verify", "state": "ended", "request": {}, "result": {}}
        session.add(
            LiveCall(id=call_id, group_id=group_id, speaker_id=speaker_ids["ana"], due_at=get_utc_now(), **call_values)
        )
        session.flush()
        for name, is_claim in (("ben", False), ("not-enrolled", True), ("ana", True)):
            delivery = WebhookDelivery(group_id=group_id, live_call_id=call_id, event="call.updated")
            delivery.speaker_id = speaker_ids.get(name)
            delivery.subject = compute_subject_digest(context.cipher, group_name, name) if is_claim else None
            delivery.body = context.cipher.encrypt_value(json.dumps({"speaker": name}).encode(), call_id)
            session.add(delivery)

    archive = zipfile.ZipFile(io.BytesIO(b"".join(export_speaker(context, Principal(), group_name, "ana"))))

    (row,) = json.loads(archive.read("data.json"))["tables"]["webhook_deliveries"]
    assert row["body"].endswith(".json")
    assert json.loads(archive.read(row["body"])) == {"speaker": "ana"}
