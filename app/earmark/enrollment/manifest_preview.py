"""The rows of an uploaded manifest, for clients that have no CSV parser."""

from earmark.base.errors import ApiError, ErrorCode
from earmark.enrollment.manifest import (
    KNOWN_COLUMNS,
    ManifestError,
    MissingHeaderError,
    guess_headings,
    normalize_heading,
    parse_manifest,
)
from earmark.enrollment.manifest_encoding import decode_manifest
from earmark.schemas.manifests import ManifestPreview, ManifestPreviewRequest, ManifestPreviewRow

MAX_LINES = 50_000


def preview_manifest(request: ManifestPreviewRequest) -> ManifestPreview:
    try:
        text, is_legacy = decode_manifest(request.content, request.text_encoding)
    except UnicodeError:
        detail = f"The file is not {request.text_encoding or 'UTF-8 or UTF-16'} text."
        raise _make_error(f"{detail} Save it as CSV in UTF-8, or choose its text encoding.") from None
    if (line_count := max(text.count("\n"), text.count("\r"))) > MAX_LINES:
        raise _make_error(f"The file has {line_count:,} lines; the limit is {MAX_LINES:,}.")
    headings = [normalize_heading(heading) for heading in request.columns.values() if heading]
    if len(set(headings)) < len(headings):
        raise _make_error("Each column needs a different heading.")
    try:
        preview = _build_preview(text, {str(name): heading for name, heading in request.columns.items()})
    except ManifestError as error:
        raise _make_error(f"The file {error}") from None
    preview.assumed_encoding = "cp1252" if is_legacy else None
    return preview


def _build_preview(text: str, mapped_headings: dict[str, str | None]) -> ManifestPreview:
    try:
        table = parse_manifest(text, mapped_headings)
    except MissingHeaderError:
        if not (headings := [heading for heading in guess_headings(text) if heading]):
            raise
        columns = {name: heading for heading in headings if (name := normalize_heading(heading)) in KNOWN_COLUMNS}
        columns = {name: heading for name, heading in (columns | mapped_headings).items() if heading in headings}
        return ManifestPreview(headings=headings, columns=columns, rows=[], assumed_encoding=None)
    return ManifestPreview(
        headings=[heading for heading in table.headings if heading],
        columns=table.headings_by_column,
        rows=[ManifestPreviewRow(line=row.line_number, values=row.values, error=row.error) for row in table.rows],
        assumed_encoding=None,
    )


def _make_error(detail: str) -> ApiError:
    return ApiError(ErrorCode.INVALID_REQUEST, detail)
