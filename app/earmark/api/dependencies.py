"""Dependencies and parameters that routes share."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Path, Query
from sqlalchemy import Select
from sqlalchemy.orm import InstrumentedAttribute, Session
from starlette.requests import HTTPConnection

from earmark.access.principals import Principal
from earmark.api.authorization import depend_on_scope
from earmark.schemas.groups import Name
from earmark.state.app_state import AppState


async def _get_app_state(connection: HTTPConnection) -> AppState:  # async, to avoid a thread pool dispatch
    return connection.app.state.app_state


AppStateDependency = Annotated[AppState, Depends(_get_app_state)]
AdminPrincipal = Annotated[Principal, depend_on_scope("admin")]
AnalystPrincipal = Annotated[Principal, depend_on_scope("analyst")]
EnrollPrincipal = Annotated[Principal, depend_on_scope("enrol")]
GroupReaderPrincipal = Annotated[Principal, depend_on_scope("enrol", "analyst")]
IdentifyPrincipal = Annotated[Principal, depend_on_scope("identify")]
GroupName = Annotated[Name, Path(examples=["customers"])]
SpeakerName = Annotated[Name, Path(examples=["ana"])]


@dataclass
class _PaginationParams:
    limit: Annotated[int, Query(ge=1, le=1000)] = 100
    after: Annotated[Name | None, Query(description="The previous page's `next`")] = None

    def fetch_page[T](
        self, session: Session, statement: Select[T], sort_column: InstrumentedAttribute[str]
    ) -> tuple[list[T], str | None]:
        """Return one page ordered by `sort_column`, and the next page's cursor."""
        statement = statement.where(sort_column > (self.after or "")).order_by(sort_column).limit(self.limit + 1)
        page = list(session.scalars(statement))
        return page[: self.limit], getattr(page[-2], sort_column.key) if len(page) > self.limit else None


Pagination = Annotated[_PaginationParams, Depends()]
