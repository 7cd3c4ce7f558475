import base64
from typing import get_args

import pytest

from earmark.base.errors import ApiError
from earmark.enrollment.manifest import KNOWN_COLUMNS
from earmark.enrollment.manifest_preview import MAX_LINES, preview_manifest
from earmark.schemas.manifests import ManifestColumn, ManifestPreviewRequest

EXPORT = (
    "Calls, January\r\n\r\nCustomer No;Recording;Consent\r\nZoë;a\\1.wav;yes, by phone\r\n;2.wav;\r\nben;3.wav;x\r\n"
)


def preview_text(text, encoding="utf-8", **fields):
    return preview_manifest(ManifestPreviewRequest(content=base64.b64encode(text.encode(encoding)), **fields))


def test_request_accepts_every_known_column():
    assert get_args(ManifestColumn) == KNOWN_COLUMNS


def test_unmapped_file_gives_its_headings_and_no_rows():
    preview = preview_text(EXPORT, columns={"file": "Recording"})
    assert (preview.headings, preview.rows) == (["Customer No", "Recording", "Consent"], [])
    assert preview.columns == {"file": "Recording", "consent": "Consent"}


def test_mapped_file_gives_each_row_or_its_error():
    preview = preview_text(EXPORT, "cp1252", columns={"speaker": "Customer No", "file": "Recording", "consent": None})
    assert [(row.line, row.values, row.error) for row in preview.rows] == [
        (4, {"speaker": "Zoë", "file": "a/1.wav"}, None),
        (5, {"file": "2.wav"}, "It has no speaker."),
        (6, {"speaker": "ben", "file": "3.wav"}, None),
    ]
    assert preview.assumed_encoding == "cp1252"


def test_other_code_page_must_be_named():
    text = "speaker,file\nАнна Иванова,1.wav\n"
    with pytest.raises(ApiError, match="choose its text encoding"):
        preview_text(text, "cp1251")
    assert preview_text(text, "cp1251", text_encoding="cp1251").rows[0].values["speaker"] == "Анна Иванова"


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        ("", {}, "needs a header row"),
        ("speaker,file\n", {}, "no rows"),
        ("a,b\n1,2\n", {"speaker": "a", "file": "A"}, "different heading"),
        ("\n" * (MAX_LINES + 1), {}, "the limit is 50,000"),
    ],
    ids=["empty", "header only", "repeated heading", "too long"],
)
def test_invalid_manifest_is_rejected_with_its_cause(text, columns, message):
    with pytest.raises(ApiError, match=message):
        preview_text(text, columns=columns)
