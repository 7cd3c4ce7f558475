"""Store the body of each webhook delivery, and a webhook's previous secrets, pause and disablement."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("webhooks", sa.Column("previous_secrets", sa.LargeBinary()))
    op.add_column("webhooks", sa.Column("disabled_at", sa.DateTime()))
    op.add_column("webhooks", sa.Column("paused_until", sa.DateTime()))
    with op.batch_alter_table("webhook_deliveries") as table:  # SQLite cannot add a constraint in place
        table.add_column(sa.Column("speaker_id", sa.Uuid()))
        table.add_column(sa.Column("body", sa.LargeBinary()))
        table.create_foreign_key(
            "fk_webhook_deliveries_speaker_id", "speakers", ["speaker_id"], ["id"], ondelete="CASCADE"
        )
        table.create_index("ix_webhook_deliveries_speaker_id", ["speaker_id"])
