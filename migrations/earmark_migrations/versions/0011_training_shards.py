"""Store the clip embeddings of each recording, and the leases with which workers share a group's training."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.add_column("recordings", sa.Column("embeddings", sa.LargeBinary()))
    op.add_column("speakers", sa.Column("training_leased_until", sa.DateTime()))
    op.add_column("speakers", sa.Column("refit_leased_until", sa.DateTime()))
