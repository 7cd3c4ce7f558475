"""Schemas of errors."""

from pydantic import BaseModel, Field

from earmark.base.errors import ErrorCode
from earmark.schemas.base import OutputModel


class ProblemDetails(OutputModel):
    """The body of every error response (RFC 9457)."""

    type: str = "about:blank"
    title: str = Field(examples=["Not Found"])
    status: int = Field(examples=[404])
    code: ErrorCode = Field(examples=["group_not_found"])
    detail: str = Field(examples=["There is no group 'customers'."])


class EmbeddedError(BaseModel):
    """An error inside a successful response."""

    code: ErrorCode = Field(examples=["insufficient_speech"])
    detail: str
