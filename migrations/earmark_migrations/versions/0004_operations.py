"""Add background refits, the erasure log and worker heartbeats."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("model_versions", sa.Column("callers", sa.JSON(), nullable=False, server_default="[]"))
    op.drop_index("ix_speaker_models_version_id_revision", "speaker_models")
    op.create_index(
        "ix_speaker_models_version_id_method_revision", "speaker_models", ["version_id", "method", "revision"]
    )
    op.create_table(
        "refits",
        sa.Column("group_id", sa.Uuid(), nullable=False),
        sa.Column("version_id", sa.Uuid(), nullable=True),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("retry_at", sa.DateTime(), nullable=False),
        sa.Column("training_error", sa.String(), nullable=True),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.ForeignKeyConstraint(["group_id"], ["groups.id"], name="fk_refits_group_id", ondelete="CASCADE"),
        sa.ForeignKeyConstraint(
            ["version_id"], ["model_versions.id"], name="fk_refits_version_id", ondelete="SET NULL"
        ),
        sa.PrimaryKeyConstraint("group_id", name="pk_refits"),
    )
    op.create_table(
        "erasures",
        sa.Column("group_id", sa.Uuid(), nullable=False),
        sa.Column("revision", sa.Integer(), nullable=False),
        sa.Column("previous", sa.Integer(), nullable=False),
        sa.Column("erased_ids", sa.JSON(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.ForeignKeyConstraint(["group_id"], ["groups.id"], name="fk_erasures_group_id", ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("group_id", "revision", name="pk_erasures"),
    )
    op.create_table(
        "workers",
        sa.Column("id", sa.Uuid(), nullable=False),
        sa.Column("host", sa.String(), nullable=False),
        sa.Column("seen_at", sa.DateTime(), nullable=False),
        sa.Column("trainings", sa.Integer(), nullable=False),
        sa.Column("failures", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_workers"),
    )
