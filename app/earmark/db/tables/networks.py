"""The table through which the processes of a Postgres deployment share their model files."""

from sqlalchemy.orm import Mapped, mapped_column

from earmark.db.tables.base import Table


class NetworkChunk(Table):
    """One part of an embedding network's file."""

    __tablename__ = "network_chunks"

    network: Mapped[str] = mapped_column(primary_key=True)  # "NAME:DIGEST"
    chunk_index: Mapped[int] = mapped_column(primary_key=True)
    data: Mapped[bytes]  # encrypted
