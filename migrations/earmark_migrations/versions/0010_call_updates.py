"""Store the options of each live call, their revision, and when its result was last confirmed."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.add_column("live_calls", sa.Column("options", sa.LargeBinary()))
    op.add_column("live_calls", sa.Column("subject", sa.LargeBinary()))
    op.add_column("live_calls", sa.Column("revision", sa.Integer(), nullable=False, server_default="0"))
    op.add_column("live_calls", sa.Column("applied_revision", sa.Integer(), nullable=False, server_default="0"))
    op.add_column("live_calls", sa.Column("checked_at", sa.DateTime()))
    op.create_index("ix_live_calls_subject", "live_calls", ["subject"])
    op.add_column("webhook_deliveries", sa.Column("subject", sa.LargeBinary()))
    op.create_index("ix_webhook_deliveries_subject", "webhook_deliveries", ["subject"])
