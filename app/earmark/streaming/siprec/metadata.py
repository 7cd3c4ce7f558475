"""Recording metadata (RFC 7865): which participant sends which stream.

Namespaces are ignored, and the element names of the RFC's drafts are accepted, because deployed clients send both.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NoReturn
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from earmark.streaming.siprec.messages import SipError

MAX_ENTRIES = 256  # of each kind, accumulated over a session's partial updates


class _TreeBuilder(ElementTree.TreeBuilder):
    def doctype(self, *_: object) -> NoReturn:
        raise ValueError("a DTD is not allowed")  # and therefore no entity declaration


@dataclass
class RecordingMetadata:
    addresses: dict[str, list[str]] = field(default_factory=dict)  # addresses of record, by participant id
    sent_streams: dict[str, set[str]] = field(default_factory=dict)  # stream ids, by participant id
    labels: dict[str, str] = field(default_factory=dict)  # SDP labels, by stream id
    mixed_streams: set[str] = field(default_factory=set)

    def get_sender_addresses(self, label: str) -> list[str]:
        return [address for sender in self._find_senders(label) for address in self.addresses.get(sender, [])]

    def is_mixed(self, label: str) -> bool:
        return len(self._find_senders(label)) > 1 or not self.mixed_streams.isdisjoint(self._find_streams(label))

    def _find_streams(self, label: str) -> set[str]:
        return {stream_id for stream_id, stream_label in self.labels.items() if stream_label == label}

    def _find_senders(self, label: str) -> list[str]:
        stream_ids = self._find_streams(label)
        return [participant_id for participant_id, sent_ids in self.sent_streams.items() if sent_ids & stream_ids]

    def merge_document(self, document: bytes) -> RecordingMetadata:
        """Return the metadata after a complete snapshot or a partial update. Raises `SipError` if it is malformed."""
        try:
            root = ElementTree.fromstring(document.strip(), ElementTree.XMLParser(target=_TreeBuilder()))
        except (ElementTree.ParseError, ValueError, LookupError) as error:  # LookupError for an unknown encoding
            raise SipError(400, "The metadata is not well-formed XML, or has a DTD.") from error
        merged = RecordingMetadata()
        if _read_texts(root, "datamode") == ["partial"]:
            merged = RecordingMetadata(
                dict(self.addresses), dict(self.sent_streams), dict(self.labels), set(self.mixed_streams)
            )
        merged._read_streams(root)
        merged._read_participants(root)
        if max(len(entries) for entries in vars(merged).values()) > MAX_ENTRIES:
            raise SipError(400, f"The metadata has more than {MAX_ENTRIES} participants or streams.")
        return merged

    def _read_streams(self, root: Element) -> None:
        for stream in _find_children(root, "stream"):
            stream_id = _get_id(stream, "stream_id")
            if labels := _read_texts(stream, "label"):
                self.labels[stream_id] = labels[0]
            if modes := _read_texts(stream, "mode"):
                (self.mixed_streams.add if "mixed" in modes else self.mixed_streams.discard)(stream_id)

    def _read_participants(self, root: Element) -> None:
        for participant in _find_children(root, "participant"):
            participant_id = _get_id(participant, "participant_id")
            addresses = [name.get("aor", "") for name in _find_children(participant, "nameid")]
            if addresses := [*filter(None, addresses), *_read_texts(participant, "aor")]:
                self.addresses[participant_id] = addresses
            if stream_ids := _read_texts(participant, "send"):
                self.sent_streams[participant_id] = set(stream_ids)
        sent_streams: dict[str, set[str]] = {}
        for association in _find_children(root, "participantstreamassoc"):
            sent_ids = sent_streams.setdefault(_get_id(association, "participant_id"), set())
            sent_ids.update([] if _has_ended(association) else _read_texts(association, "send"))
        self.sent_streams |= sent_streams
        has_left: dict[str, bool] = {}
        for association in _find_children(root, "participantsessionassoc"):
            participant_id = _get_id(association, "participant_id")
            has_left[participant_id] = has_left.get(participant_id, True) and _has_ended(association)
        for participant_id in filter(has_left.get, has_left):
            self.sent_streams.pop(participant_id, None)


def _find_children(parent: Element, *names: str) -> Iterator[Element]:
    return (child for child in parent if _get_local_name(child) in names)


def _get_local_name(element: Element) -> str:
    return element.tag.rpartition("}")[2].lower()


def _get_id(element: Element, attribute: str) -> str:
    return element.get(attribute) or element.get("id", "")


def _read_texts(parent: Element, name: str) -> list[str]:
    """Return the texts in the children called `name`, and in their children, as in `<send><id>…</id></send>`."""
    elements = (element for child in _find_children(parent, name) for element in (child, *child))
    return [text for element in elements if (text := (element.text or "").strip())]


def _has_ended(association: Element) -> bool:
    """Return whether the association's last event is a disassociation."""
    events = _find_children(association, "associate-time", "disassociate-time")
    return [_get_local_name(event) for event in events if event.text][-1:] == ["disassociate-time"]
