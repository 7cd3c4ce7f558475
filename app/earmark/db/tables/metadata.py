"""Key-value metadata that all processes of a deployment share."""

from sqlalchemy.orm import Mapped, mapped_column

from earmark.db.tables.base import Table


class DeploymentMetadata(Table):
    __tablename__ = "deployment"

    name: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[str]
