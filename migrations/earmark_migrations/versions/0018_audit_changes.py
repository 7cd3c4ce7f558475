"""Add old and new values to audit events, and the index that lists their groups and actors."""

import sqlalchemy as sa
from alembic import op

revision = "0018"
down_revision = "0017"


def upgrade() -> None:
    op.add_column("audit_events", sa.Column("changes", sa.JSON()))
    op.create_index("ix_audit_events_group_name_actor", "audit_events", ["group_name", "actor"])
