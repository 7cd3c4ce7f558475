"""Analysts' marks on decision records: the caller is confirmed to be a fraudster, or genuine."""

from sqlalchemy import select, update

from earmark.access.audit import add_audit_event
from earmark.access.principals import Principal
from earmark.base.clock import get_utc_now
from earmark.base.ids import Id
from earmark.db.tables.groups import Group
from earmark.db.tables.privacy import DecisionRecord
from earmark.groups.record_queries import require_record
from earmark.groups.records import flush_decision_records
from earmark.schemas.records import Mark, Record
from earmark.state.app_state import AppState


def set_mark(state: AppState, principal: Principal, group_name: str, record_id: Id, mark: Mark | None) -> Record:
    """Set or remove the mark of a record and of those that supersede it, since the summary counts only the last."""
    flush_decision_records(state)
    values = {"mark": mark, "marked_at": mark and get_utc_now(), "marked_by": mark and principal.key_id}
    with state.database.write() as session:
        # An erasure locks the group first, so this lock keeps the record and its speaker until the commit.
        session.execute(select(Group.id).filter_by(name=group_name).with_for_update(read=True, key_share=True))
        record = require_record(state, session, principal, group_name, record_id)
        statement = update(DecisionRecord).values(values).returning(DecisionRecord.superseded_by)
        next_id: Id | None = record_id
        while next_id:
            next_id = session.scalar(statement.where(DecisionRecord.id == next_id))
        speaker_id = session.scalar(select(DecisionRecord.speaker_id).filter_by(id=record_id))
        action, detail = ("mark_answer", f"{record_id} {mark}") if mark else ("unmark_answer", str(record_id))
        add_audit_event(
            state,
            session,
            principal,
            action,
            group_name,
            record.speaker,
            speaker_id=speaker_id,
            detail=detail,
            changes={"mark": (record.mark, mark)},
        )
        return require_record(state, session, principal, group_name, record_id)
