"""Add the journal of decision records."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.create_table(
        "decision_journal",
        sa.Column("id", sa.Uuid(), primary_key=True),
        sa.Column("record", sa.LargeBinary(), nullable=False),
    )
