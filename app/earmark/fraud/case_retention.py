"""Deletes what a group's `failed_call_days` no longer permits, and the cases that have lost their voiceprints."""

from datetime import timedelta

from sqlalchemy import delete, distinct, func, select

from earmark.base.clock import get_utc_now
from earmark.db.batches import delete_in_batches
from earmark.db.tables.fraud import FraudCase, RetainedVoiceprint
from earmark.db.tables.groups import Group
from earmark.db.tables.streaming import WebhookDelivery
from earmark.fraud.cases import MIN_CASE_ACCOUNTS
from earmark.fraud.voiceprints import KEEPS_FAILED_CALLS, RETENTION_DAYS
from earmark.state.app_state import AppState

DELIVERY_RETENTION = timedelta(hours=24)


def purge_case_data(state: AppState) -> None:
    """Apply a lowered `failed_call_days` to the calls already stored. `expires_at` covers the others."""
    now = get_utc_now()
    with state.database.read() as session:
        days_by_group = session.execute(select(Group.id, RETENTION_DAYS).where(KEEPS_FAILED_CALLS)).all()
        has_voiceprints = select(RetainedVoiceprint.id).filter_by(group_id=Group.id).exists()
        disabled_group_ids = session.scalars(select(Group.id).where(~KEEPS_FAILED_CALLS, has_voiceprints)).all()
    for group_id in disabled_group_ids:
        delete_in_batches(state.database, RetainedVoiceprint, RetainedVoiceprint.group_id == group_id)
    for group_id, days in days_by_group:
        is_call = (RetainedVoiceprint.group_id == group_id) & (RetainedVoiceprint.source == "call")
        is_expired = RetainedVoiceprint.created_at <= now - timedelta(days=days)
        delete_in_batches(state.database, RetainedVoiceprint, is_call & is_expired)
    is_stale = WebhookDelivery.case_id.is_not(None) & (WebhookDelivery.created_at <= now - DELIVERY_RETENTION)
    delete_in_batches(state.database, WebhookDelivery, is_stale)
    _delete_dissolved_cases(state)


def _delete_dissolved_cases(state: AppState) -> None:
    account_count = select(func.count(distinct(RetainedVoiceprint.speaker_id))).filter_by(case_id=FraudCase.id)
    is_dissolved = account_count.scalar_subquery() < MIN_CASE_ACCOUNTS
    with state.database.read() as session:
        group_ids = session.scalars(select(FraudCase.group_id).where(is_dissolved).distinct()).all()
    for group_id in group_ids:
        with state.database.write() as session:
            session.get(Group, group_id, with_for_update=True)
            session.connection().execute(delete(FraudCase).where(FraudCase.group_id == group_id, is_dissolved))
