"""Add the speakers' search names, and each recording's uploader and confirmed flags."""

import unicodedata

import sqlalchemy as sa
from alembic import op

revision = "0017"
down_revision = "0016"

REPLACEMENTS = str.maketrans(
    {"ø": "o", "ł": "l", "đ": "d", "ð": "d", "ħ": "h", "\u0131": "i", "æ": "ae", "œ": "oe", "þ": "th", "\u2019": "'"}
)


def fold_text(text: str) -> str:
    """The service's `fold_text` at this revision. Migrations import nothing of the service."""
    decomposed = unicodedata.normalize("NFKD", text).casefold()
    return "".join(char for char in decomposed if not unicodedata.combining(char)).translate(REPLACEMENTS)


def upgrade() -> None:
    op.add_column("recordings", sa.Column("uploader_id", sa.Uuid(), nullable=True))
    op.add_column("recordings", sa.Column("uploader_name", sa.String(), nullable=True))
    op.add_column("recordings", sa.Column("confirmed_flags", sa.JSON(), nullable=False, server_default="[]"))
    op.add_column("speakers", sa.Column("search_name", sa.String(), nullable=False, server_default=""))
    connection = op.get_bind()
    rows = connection.execute(sa.text("SELECT id, name FROM speakers"))
    if values := [{"id": speaker_id, "search_name": fold_text(name)} for speaker_id, name in rows]:
        connection.execute(sa.text("UPDATE speakers SET search_name = :search_name WHERE id = :id"), values)
