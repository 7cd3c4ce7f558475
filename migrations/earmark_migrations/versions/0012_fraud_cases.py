"""Add retained voiceprints, fraud cases and listed voices, and let a webhook delivery belong to a case."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def _build_reference(table: str, column: str, parent: str, ondelete: str = "CASCADE") -> sa.ForeignKeyConstraint:
    return sa.ForeignKeyConstraint([column], [f"{parent}.id"], name=f"fk_{table}_{column}", ondelete=ondelete)


def _create_voiceprint_table(table: str, *items: Any) -> None:
    op.create_table(
        table,
        sa.Column("id", sa.Uuid(), nullable=False),
        sa.Column("group_id", sa.Uuid(), nullable=False),
        sa.Column("index_key", sa.BigInteger(), nullable=False),
        sa.Column("network", sa.String(), nullable=False),
        sa.Column("speech_seconds", sa.Double(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("expires_at", sa.DateTime()),
        sa.Column("embedding", sa.LargeBinary(), nullable=False),
        *items,
        sa.PrimaryKeyConstraint("id", name=f"pk_{table}"),
        sa.UniqueConstraint("index_key", name=f"uq_{table}_index_key"),
        _build_reference(table, "speaker_id", "speakers"),
    )
    _create_indexes(table, ["expires_at"], ["speaker_id"], ["group_id", "network", "index_key"])


def _create_indexes(table: str, *column_lists: list[str]) -> None:
    for columns in column_lists:
        op.create_index("_".join(["ix", table, *columns]), table, columns)


def upgrade() -> None:
    op.create_table(
        "fraud_cases",
        sa.Column("id", sa.Uuid(), nullable=False),
        sa.Column("group_id", sa.Uuid(), nullable=False),
        sa.Column("status", sa.String(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("updated_at", sa.DateTime(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_fraud_cases"),
        _build_reference("fraud_cases", "group_id", "groups"),
    )
    _create_indexes("fraud_cases", ["group_id", "created_at", "id"])
    _create_voiceprint_table(
        "retained_voiceprints",
        sa.Column("speaker_id", sa.Uuid(), nullable=False),
        sa.Column("source", sa.String(), nullable=False),
        sa.Column("speaker_revision", sa.Integer()),
        sa.Column("answer_id", sa.Uuid()),
        sa.Column("reference", sa.String()),
        sa.Column("search_due_at", sa.DateTime()),
        sa.Column("case_id", sa.Uuid()),
        _build_reference("retained_voiceprints", "case_id", "fraud_cases", "SET NULL"),
    )
    _create_indexes(
        "retained_voiceprints",
        ["answer_id"],
        ["case_id"],
        ["search_due_at"],
        ["group_id", "source", "created_at", "id"],
    )
    _create_voiceprint_table(
        "listed_voiceprints",
        sa.Column("speaker_id", sa.Uuid()),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("source_id", sa.Uuid(), nullable=False),
        sa.UniqueConstraint("group_id", "name", "source_id", name="uq_listed_voiceprints_group_id_name_source_id"),
        _build_reference("listed_voiceprints", "group_id", "groups"),
    )
    with op.batch_alter_table("webhook_deliveries") as table:  # SQLite cannot change a column in place
        table.alter_column("live_call_id", existing_type=sa.Uuid(), nullable=True)
        table.add_column(sa.Column("case_id", sa.Uuid()))
        table.create_foreign_key(
            "fk_webhook_deliveries_case_id", "fraud_cases", ["case_id"], ["id"], ondelete="CASCADE"
        )
        table.create_index("ix_webhook_deliveries_case_id", ["case_id"])
