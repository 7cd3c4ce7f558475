"""Add live calls and their webhooks."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def _make_cascade_foreign_key(target: str) -> sa.ForeignKey:
    return sa.ForeignKey(target, ondelete="CASCADE")


def upgrade() -> None:
    op.create_table(
        "live_calls",
        sa.Column("id", sa.Uuid(), primary_key=True),
        sa.Column("group_id", sa.Uuid(), _make_cascade_foreign_key("groups.id"), nullable=False),
        sa.Column("call_id", sa.String(), nullable=False),
        sa.Column("task", sa.String(), nullable=False),
        sa.Column("state", sa.String(), nullable=False),
        sa.Column("speaker_id", sa.Uuid(), _make_cascade_foreign_key("speakers.id"), index=True),
        sa.Column("key_id", sa.Uuid()),
        sa.Column("token_digest", sa.LargeBinary()),
        sa.Column("request", sa.JSON(), nullable=False),
        sa.Column("result", sa.JSON(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("due_at", sa.DateTime(), nullable=False, index=True),
        sa.UniqueConstraint("group_id", "call_id", name="uq_live_calls_group_id_call_id"),
        sa.UniqueConstraint("token_digest", name="uq_live_calls_token_digest"),
    )
    op.create_table(
        "webhooks",
        sa.Column("group_id", sa.Uuid(), _make_cascade_foreign_key("groups.id"), primary_key=True),
        sa.Column("url", sa.String(), nullable=False),
        sa.Column("secret", sa.LargeBinary(), nullable=False),
        sa.Column("last_error", sa.String()),
    )
    op.create_table(
        "webhook_deliveries",
        sa.Column("id", sa.Uuid(), primary_key=True),
        sa.Column("group_id", sa.Uuid(), _make_cascade_foreign_key("webhooks.group_id"), nullable=False, index=True),
        sa.Column("live_call_id", sa.Uuid(), _make_cascade_foreign_key("live_calls.id"), nullable=False, index=True),
        sa.Column("event", sa.String(), nullable=False),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("due_at", sa.DateTime(), nullable=False, index=True),
    )
