"""Export of decision records as CSV."""

import codecs
import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence

from earmark.access.audit import add_audit_event
from earmark.access.keys import refresh_principal
from earmark.access.principals import Principal
from earmark.base.csv_text import escape_formula
from earmark.db.queries import require_group
from earmark.groups.record_queries import fetch_record_page
from earmark.groups.records import flush_decision_records
from earmark.schemas.records import MAX_PAGE_SIZE, Record, RecordFilter, RecordPageQuery
from earmark.state.app_state import AppState

QUALITY_COLUMNS = ("snr_db", "clipped_fraction", "lost_fraction", "problems")
CSV_COLUMNS = tuple(
    column for name in Record.model_fields for column in (QUALITY_COLUMNS if name == "quality" else (name,))
)


def export_records(state: AppState, principal: Principal, group_name: str, filters: RecordFilter) -> Iterator[bytes]:
    """Return the file's chunks. `group_not_found` is raised by this call, before iteration starts."""
    flush_decision_records(state)
    with state.database.write() as session:
        require_group(session, group_name)
        add_audit_event(state, session, principal, "export_answers", group_name)
    query = RecordPageQuery(limit=MAX_PAGE_SIZE).model_copy(update=dict(filters))
    return _stream_csv(state, principal, group_name, query)


def _stream_csv(state: AppState, principal: Principal, group_name: str, query: RecordPageQuery) -> Iterator[bytes]:
    """Read each page in its own transaction, so that a slow download holds no connection and outlasts no revocation."""
    yield codecs.BOM_UTF8 + _format_rows([CSV_COLUMNS])  # without it, spreadsheets assume a legacy encoding
    while True:
        principal = refresh_principal(state, principal)
        with state.database.read() as session:
            page = fetch_record_page(state, session, principal, group_name, query)
        yield _format_rows(map(_build_row, page.answers))
        if not page.next:
            return
        query = query.model_copy(update={"after": page.next})


def _build_row(record: Record) -> list[object]:
    values = record.model_dump(mode="json")
    values |= values["quality"] or {}
    return [_format_cell(values.get(column)) for column in CSV_COLUMNS]


def _format_cell(value: object) -> object:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False) if value else None
    return escape_formula(value)


def _format_rows(rows: Iterable[Sequence[object]]) -> bytes:
    buffer = io.StringIO()
    csv.writer(buffer, quoting=csv.QUOTE_STRINGS).writerows(rows)
    return buffer.getvalue().encode()
