"""The operator's rules, which select a recording session's group and the customer's stream."""

import re
from collections.abc import Iterable
from typing import Literal, Self

from aiosipua import SipRequest
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from earmark.schemas.groups import Name
from earmark.schemas.streaming import CallRequest
from earmark.streaming.siprec.messages import SipError
from earmark.streaming.siprec.metadata import RecordingMetadata

MAX_CALL_ID_LENGTH = 128


class Rule(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    group: Name
    when: dict[str, re.Pattern[str]] = {}  # by header name, or `Request-URI`
    label: str | None = None
    customer: re.Pattern[str] | None = None  # searched for in a participant's address of record
    agent: re.Pattern[str] | None = None
    task: Literal["verify", "identify"] = "verify"
    call_id_header: str | None = None
    speaker_header: str | None = None

    @model_validator(mode="after")
    def _validate_selector(self) -> Self:
        if sum(selector is not None for selector in (self.label, self.customer, self.agent)) != 1:
            raise ValueError("a rule needs exactly one of `label`, `customer` and `agent`")
        return self

    def matches_request(self, request: SipRequest) -> bool:
        return all(
            any(map(pattern.search, [request.uri] if name.lower() == "request-uri" else request.headers.get(name)))
            for name, pattern in self.when.items()
        )

    def can_select(self, label: str) -> bool:
        """Return whether any metadata could select the stream with `label`."""
        return self.label in (None, label)

    def select_stream(self, labels: Iterable[str], metadata: RecordingMetadata) -> str | None:
        """Return the label of the customer's stream, or None unless exactly one unmixed stream qualifies."""
        selected = [label for label in labels if not metadata.is_mixed(label) and self._is_customer(label, metadata)]
        return selected[0] if len(selected) == 1 else None

    def may_have_customer(self, label: str, metadata: RecordingMetadata) -> bool:
        return metadata.is_mixed(label) or self._is_customer(label, metadata)

    def _is_customer(self, label: str, metadata: RecordingMetadata) -> bool:
        addresses = metadata.get_sender_addresses(label)
        if self.customer:
            return any(map(self.customer.search, addresses))
        if self.agent:
            return bool(addresses) and not any(map(self.agent.search, addresses))
        return label == self.label

    def build_call_requests(self, request: SipRequest) -> list[CallRequest]:
        """Return a request for each usable call id, in order of preference.

        The SIP Call-ID is the fallback, because a transfer can start another session with the same header value.
        """
        header_value = self.call_id_header and request.get_header(self.call_id_header)
        values = [(header_value or "").partition(";")[0].strip(), request.call_id]
        speaker = (self.speaker_header and request.get_header(self.speaker_header)) or None
        task = "verify" if speaker else self.task
        try:
            return [CallRequest(call_id=to_call_id(value), task=task, speaker=speaker) for value in values if value]
        except ValidationError:
            raise SipError(400, f"The header {self.speaker_header} is not a valid speaker name.") from None


def to_call_id(value: str) -> str:
    """Map a header value to the alphabet and length of a call id."""
    call_id = re.sub(r"[^A-Za-z0-9_.:@+=-]", "_", value)
    return (call_id if call_id[0].isalnum() else f"sip{call_id}")[:MAX_CALL_ID_LENGTH]
