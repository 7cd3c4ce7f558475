"""Add the checks' results and analysts' marks to decision records, and the index for filters and summaries."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"

COLUMN_NAMES_BY_TYPE: tuple[tuple[sa.types.TypeEngine[Any], tuple[str, ...]], ...] = (
    (sa.Boolean(), ("verification", "several_voices", "replay", "synthetic", "watchlist_hit")),
    (sa.Double(), ("score_threshold", "probability", "snr_db", "clipped_fraction", "lost_fraction")),
    (sa.JSON(), ("quality_problems", "watchlists")),
    (sa.Uuid(), ("superseded_by", "marked_by")),
    (sa.String(), ("mark",)),
    (sa.DateTime(), ("marked_at",)),
)
FILTER_COLUMNS = (
    "expires_at", "superseded_by", "verification", "watchlist_hit", "replay", "synthetic", "call", "decision", "reason",
    "mark",
)  # fmt: skip


def upgrade() -> None:
    for column_type, names in COLUMN_NAMES_BY_TYPE:
        for name in names:
            op.add_column("answer_records", sa.Column(name, column_type))
    op.drop_index("ix_answer_records_group_id", "answer_records")
    op.create_index(
        "ix_answer_records_group_id_at_id",
        "answer_records",
        ["group_id", "at", "id"],
        postgresql_include=FILTER_COLUMNS,
    )
    if op.get_bind().dialect.name == "postgresql":
        # An index-only scan reads the table for each row that was written since the last vacuum.
        op.execute(
            "ALTER TABLE answer_records SET "
            "(autovacuum_vacuum_insert_scale_factor = 0.02, autovacuum_vacuum_scale_factor = 0.02)"
        )
    op.create_table(
        "watchlist_hits",
        sa.Column("answer_id", sa.Uuid(), nullable=False),
        sa.Column("watchlist", sa.String(), nullable=False),
        sa.Column("speaker_id", sa.Uuid()),
        sa.Column("voiceprint_id", sa.Uuid()),
        sa.PrimaryKeyConstraint("answer_id", "watchlist", name="pk_watchlist_hits"),
        sa.ForeignKeyConstraint(
            ["answer_id"], ["answer_records.id"], name="fk_watchlist_hits_answer_id", ondelete="CASCADE"
        ),
        sa.ForeignKeyConstraint(
            ["speaker_id"], ["speakers.id"], name="fk_watchlist_hits_speaker_id", ondelete="CASCADE"
        ),
        sa.ForeignKeyConstraint(
            ["voiceprint_id"], ["listed_voiceprints.id"], name="fk_watchlist_hits_voiceprint_id", ondelete="CASCADE"
        ),
    )
    op.create_index("ix_watchlist_hits_speaker_id", "watchlist_hits", ["speaker_id"])
    op.create_index("ix_watchlist_hits_voiceprint_id", "watchlist_hits", ["voiceprint_id"])
