import pytest

from earmark.base.errors import ErrorCode
from earmark.cli.service_errors import AGENT_ERROR_CODES, FILE_ERROR_CODES, SPEAKER_ERROR_CODES, is_speaker_error
from earmark_client import ServiceError


def test_classified_codes_are_in_the_catalog():
    client_codes = {"unreadable_file"}
    assert {*AGENT_ERROR_CODES, *FILE_ERROR_CODES, *SPEAKER_ERROR_CODES} - client_codes <= set(ErrorCode)


@pytest.mark.parametrize(
    ("code", "row_options", "expected"),
    [
        (ErrorCode.TOO_MANY_HELD, {}, True),
        (ErrorCode.TOO_MANY_RECORDINGS, {}, True),
        (ErrorCode.TOO_MANY_SPEAKERS, {}, True),
        (ErrorCode.NOT_TRAINED, {"leave_out": "agent"}, True),
        (ErrorCode.GROUP_NOT_FOUND, {"leave_out": "staff/agent"}, True),
        (ErrorCode.SPEAKER_NOT_FOUND, {}, False),  # the agent in --leave-out applies to every speaker
        (ErrorCode.FORBIDDEN, {"expires_at": "2099-01-31"}, False),
        (ErrorCode.DATABASE_UNAVAILABLE, {"leave_out": "agent"}, False),
    ],
)
def test_speaker_errors_are_distinguished_from_global_errors(code, row_options, expected):
    assert is_speaker_error(ServiceError(code.status, code, "Rejected."), row_options) is expected
