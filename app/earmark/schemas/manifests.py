"""Schemas of the preview of an enrollment manifest."""

from typing import Annotated, Literal

from pydantic import Base64Bytes, BaseModel, ConfigDict, Field, StringConstraints

ManifestColumn = Literal[
    "speaker", "file", "reference", "channel", "encoding", "sample_rate", "leave_out", "consent", "consented_at",
    "expires_at",
]  # fmt: skip
TextEncoding = Literal[
    "utf-8", "utf-16", "cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp1258",
    "cp874", "cp932", "cp949", "cp950", "gb18030", "mac-roman",
]  # fmt: skip
Heading = Annotated[str, StringConstraints(min_length=1, max_length=1000)]


class ManifestPreviewRequest(BaseModel):
    model_config = ConfigDict(
        extra="forbid", json_schema_extra={"examples": [{"content": "c3BlYWtlcixmaWxlCmFuYSwxLndhdgo="}]}
    )

    content: Base64Bytes = Field(description="The CSV file, in Base64; at most 3 MB and 50,000 lines")
    text_encoding: TextEncoding | None = Field(None, description="By default Unicode, or Western European text")
    columns: dict[ManifestColumn, Heading | None] = Field(
        {}, description="The heading of each column whose heading is not its name; null ignores the column"
    )


class ManifestPreviewRow(BaseModel):
    line: int = Field(examples=[2])
    values: dict[str, str] = Field(description="By column", examples=[{"speaker": "ana", "file": "1.wav"}])
    error: str | None = Field(description="Why the row cannot be enrolled", examples=[None])


class ManifestPreview(BaseModel):
    headings: list[str]
    columns: dict[str, str] = Field(description="The heading of each column that was found")
    rows: list[ManifestPreviewRow] = Field(description="Empty until the columns `speaker` and `file` are found")
    assumed_encoding: str | None = Field(description="Set if the file is not Unicode and has no `text_encoding`")
