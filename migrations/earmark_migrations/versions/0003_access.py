"""Add API keys, consent, expiry, opt-outs, the audit log and decision records."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("groups", sa.Column("next_expiry_at", sa.DateTime()))
    op.add_column("speakers", sa.Column("consent", sa.String()))
    op.add_column("speakers", sa.Column("consented_at", sa.DateTime()))
    op.add_column("speakers", sa.Column("expires_at", sa.DateTime()))
    op.add_column("speakers", sa.Column("failed_verifications", sa.Integer(), nullable=False, server_default="0"))
    op.add_column("speakers", sa.Column("throttled_until", sa.DateTime()))
    op.create_index("ix_speakers_group_id_expires_at", "speakers", ["group_id", "expires_at"])
    op.create_table(
        "api_keys",
        sa.Column("id", sa.Uuid(), nullable=False),
        sa.Column("hashed", sa.String(), nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("scopes", sa.JSON(), nullable=False),
        sa.Column("groups", sa.JSON()),
        sa.Column("scores", sa.Boolean(), nullable=False),
        sa.Column("calls_per_minute", sa.Integer()),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("revoked_at", sa.DateTime()),
        sa.PrimaryKeyConstraint("id", name="pk_api_keys"),
        sa.UniqueConstraint("hashed", name="uq_api_keys_hashed"),
    )
    op.create_table(
        "rate_windows",
        sa.Column("key", sa.String(), nullable=False),
        sa.Column("taken", sa.Integer(), nullable=False),
        sa.Column("ends_at", sa.DateTime(), nullable=False),
        sa.PrimaryKeyConstraint("key", name="pk_rate_windows"),
    )
    op.create_table(
        "opt_outs",
        sa.Column("subject", sa.LargeBinary(), nullable=False),
        sa.Column("group_name", sa.String(), nullable=False, index=True),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("name", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("subject", name="pk_opt_outs"),
    )
    op.create_table(
        "audit_events",
        sa.Column("id", sa.Uuid(), nullable=False),
        sa.Column("at", sa.DateTime(), nullable=False),
        sa.Column("key_id", sa.Uuid()),
        sa.Column("actor", sa.String(), nullable=False),
        sa.Column("action", sa.String(), nullable=False),
        sa.Column("group_name", sa.String()),
        sa.Column("subject", sa.LargeBinary(), index=True),
        sa.Column("speaker_id", sa.Uuid(), index=True),
        sa.Column("detail", sa.String()),
        sa.PrimaryKeyConstraint("id", name="pk_audit_events"),
        sa.ForeignKeyConstraint(
            ["speaker_id"], ["speakers.id"], name="fk_audit_events_speaker_id", ondelete="SET NULL"
        ),
        sa.Index("ix_audit_events_at_id", "at", "id"),
        sa.Index("ix_audit_events_action_at", "action", "at"),
    )
    op.create_table(
        "answer_records",
        sa.Column("id", sa.Uuid(), nullable=False),
        sa.Column("group_id", sa.Uuid(), nullable=False, index=True),
        sa.Column("speaker_id", sa.Uuid(), index=True),
        sa.Column("key_id", sa.Uuid()),
        sa.Column("call", sa.String(), nullable=False),
        sa.Column("reference", sa.String(), index=True),
        sa.Column("decision", sa.String(), nullable=False),
        sa.Column("reason", sa.String()),
        sa.Column("score", sa.Double()),
        sa.Column("false_match_rate", sa.Double(), nullable=False),
        sa.Column("engine", sa.String(), nullable=False),
        sa.Column("revision", sa.Integer(), nullable=False),
        sa.Column("model", sa.String(), nullable=False),
        sa.Column("speech_seconds", sa.Double(), nullable=False),
        sa.Column("at", sa.DateTime(), nullable=False),
        sa.Column("expires_at", sa.DateTime(), nullable=False, index=True),
        sa.PrimaryKeyConstraint("id", name="pk_answer_records"),
        sa.ForeignKeyConstraint(["group_id"], ["groups.id"], name="fk_answer_records_group_id", ondelete="CASCADE"),
        sa.ForeignKeyConstraint(
            ["speaker_id"], ["speakers.id"], name="fk_answer_records_speaker_id", ondelete="CASCADE"
        ),
    )
