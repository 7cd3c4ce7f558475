"""Add audio fingerprints and diarization jobs."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def _make_cascade_foreign_key(table: str) -> sa.ForeignKey:
    return sa.ForeignKey(f"{table}.id", ondelete="CASCADE")


def upgrade() -> None:
    op.create_table(
        "fingerprints",
        sa.Column("id", sa.Uuid(), primary_key=True),
        sa.Column("speaker_id", sa.Uuid(), _make_cascade_foreign_key("speakers"), nullable=False, index=True),
        sa.Column("recording_id", sa.Uuid(), _make_cascade_foreign_key("recordings"), index=True),
        sa.Column("attempt", sa.LargeBinary()),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("expires_at", sa.DateTime(), index=True),
        sa.Column("marks", sa.LargeBinary(), nullable=False),
    )
    op.create_table(
        "diarisation_jobs",
        sa.Column("id", sa.Uuid(), primary_key=True),
        sa.Column("group_id", sa.Uuid(), _make_cascade_foreign_key("groups"), nullable=False, index=True),
        sa.Column("state", sa.String(), nullable=False),
        sa.Column("options", sa.JSON(), nullable=False),
        sa.Column("n_blocks", sa.Integer(), nullable=False),
        sa.Column("progress", sa.Double(), nullable=False),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("leased_until", sa.DateTime(), nullable=False),
        sa.Column("error", sa.JSON()),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("expires_at", sa.DateTime(), nullable=False, index=True),
        sa.Column("result", sa.LargeBinary()),
    )
    op.create_table(
        "diarisation_audio",
        sa.Column("job_id", sa.Uuid(), _make_cascade_foreign_key("diarisation_jobs"), primary_key=True),
        sa.Column("block", sa.Integer(), primary_key=True),
        sa.Column("channel", sa.Integer(), primary_key=True),
        sa.Column("audio", sa.LargeBinary(), nullable=False),
    )
    op.create_table(
        "diarisation_speakers",
        sa.Column("job_id", sa.Uuid(), _make_cascade_foreign_key("diarisation_jobs"), primary_key=True),
        sa.Column("voice", sa.Integer(), primary_key=True),
        sa.Column("speaker_id", sa.Uuid(), _make_cascade_foreign_key("speakers"), nullable=False, index=True),
    )
