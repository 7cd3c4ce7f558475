"""Record whether a model version has deferred speaker models. Existing groups go on training every classifier."""

import sqlalchemy as sa
from alembic import op

revision = "0014"
down_revision = "0013"


def upgrade() -> None:
    for name, default in (("has_deferred_models", sa.false()), ("are_classifiers_used", sa.true())):
        op.add_column("model_versions", sa.Column(name, sa.Boolean(), nullable=False, server_default=default))
