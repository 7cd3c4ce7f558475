"""Streams the customer's audio of an Amazon Connect contact from Kinesis Video Streams to Earmark.

Deploy it as a Lambda function with the handler `amazon_connect_bridge.handle_event`, and invoke it asynchronously after
the flow's "Start media streaming" block. It needs boto3 and earmark_client, and reads EARMARK_URL, EARMARK_API_KEY and
EARMARK_GROUP. The call ID in Earmark is the contact ID. The optional function input parameter `speaker` is the claim.
"""

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import boto3

from earmark_client import Client

CUSTOMER_TRACK_NAMES = (b"AUDIO_FROM_CUSTOMER", b"Track_audio/L16")
MAX_ELEMENT_BYTES = 2**20

# Matroska element IDs (RFC 9559).
EBML_HEADER, TRACK_ENTRY, TRACK_NUMBER, TRACK_NAME = 0x1A45DFA3, 0xAE, 0xD7, 0x536E
SIMPLE_BLOCK, TAG_NAME, TAG_STRING = 0xA3, 0x45A3, 0x4487
# Segment, Tracks, TrackEntry, Cluster, Tags, Tag and SimpleTag.
MASTER_ELEMENTS = {0x18538067, 0x1654AE6B, TRACK_ENTRY, 0x1F43B675, 0x1254C367, 0x7373, 0x67C8}
LACING_FLAGS = 0x06


@dataclass
class Fragment:
    tags: dict[bytes, bytes] = field(default_factory=dict)
    customer_audio: bytes = b""


def handle_event(event: Mapping[str, Any], _context: object = None) -> None:
    contact = event["Details"]["ContactData"]
    with (
        Client(os.environ["EARMARK_URL"], os.environ["EARMARK_API_KEY"]) as earmark,
        closing(open_media_stream(contact["MediaStreams"]["Customer"]["Audio"])) as stream,
    ):
        frames = read_customer_audio(stream, contact["ContactId"])
        options = {"encoding": "s16le", "sample_rate": 8000, "call_id": contact["ContactId"], "task": "verify"}
        speaker = event["Details"].get("Parameters", {}).get("speaker") or None
        for _ in earmark.stream(os.environ["EARMARK_GROUP"], frames, speaker=speaker, **options):
            pass  # the flow and the agent's desktop read the results by call ID


def open_media_stream(audio: Mapping[str, str]) -> BinaryIO:
    stream_arn = audio["StreamARN"]
    endpoint = boto3.client("kinesisvideo").get_data_endpoint(StreamARN=stream_arn, APIName="GET_MEDIA")
    media_client = boto3.client("kinesis-video-media", endpoint_url=endpoint["DataEndpoint"])
    selector = {"StartSelectorType": "FRAGMENT_NUMBER", "AfterFragmentNumber": audio["StartFragmentNumber"]}
    return media_client.get_media(StreamARN=stream_arn, StartSelector=selector)["Payload"]


def read_customer_audio(stream: BinaryIO, contact_id: str) -> Iterator[bytes]:
    """Yield 16-bit PCM at 8 kHz. Connect reuses a stream for later contacts, so stop at another contact's fragment."""
    for fragment in read_fragments(stream):
        if error_code := fragment.tags.get(b"AWS_KINESISVIDEO_ERROR_CODE"):
            raise OSError(f"GetMedia failed: {error_code.decode()}")
        if fragment.tags.get(b"ContactId", contact_id.encode()) != contact_id.encode():
            return
        yield fragment.customer_audio


def read_fragments(stream: BinaryIO) -> Iterator[Fragment]:
    """Yield each fragment, a Matroska document of its own, once it is complete: its tags may follow its audio."""
    fragment, tag_name = Fragment(), b""
    tracks: list[dict[int, bytes]] = []
    for element_id, data in read_elements(stream):
        if element_id == EBML_HEADER:
            yield fragment
            fragment, tracks = Fragment(), []
        elif element_id == TRACK_ENTRY:
            tracks.append({})
        elif element_id in (TRACK_NUMBER, TRACK_NAME):
            tracks[-1][element_id] = data
        elif element_id == TAG_NAME:
            tag_name = data
        elif element_id == TAG_STRING:
            fragment.tags[tag_name] = data
        elif element_id == SIMPLE_BLOCK:
            track_names = {int.from_bytes(track[TRACK_NUMBER]): track.get(TRACK_NAME) for track in tracks}
            block = io.BytesIO(data)
            if track_names.get(read_variable_integer(block)) in CUSTOMER_TRACK_NAMES:
                if block.read(3)[2] & LACING_FLAGS:  # a 16-bit timestamp, then the flags
                    raise ValueError("Laced Matroska blocks are not supported.")
                fragment.customer_audio += block.read()
    yield fragment


def read_elements(stream: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Yield `(id, data)` in document order. A master element has no data, so its size may be unknown."""
    try:
        while True:
            element_id, size = read_variable_integer(stream, keep_marker=True), read_variable_integer(stream)
            if element_id not in MASTER_ELEMENTS and size > MAX_ELEMENT_BYTES:
                raise ValueError(f"Element {element_id:#x} has {size} bytes; the limit is {MAX_ELEMENT_BYTES}.")
            yield element_id, b"" if element_id in MASTER_ELEMENTS else read_exactly(stream, size)
    except EOFError:
        return


def read_variable_integer(stream: BinaryIO, *, keep_marker: bool = False) -> int:
    """Read an EBML integer (RFC 8794), whose leading zero bits count its further bytes."""
    first_byte = read_exactly(stream, 1)
    byte_count = 9 - first_byte[0].bit_length()
    value = int.from_bytes(first_byte + read_exactly(stream, byte_count - 1))
    return value if keep_marker else value & ((1 << 7 * byte_count) - 1)


def read_exactly(stream: BinaryIO, byte_count: int) -> bytes:
    data = b""
    while len(data) < byte_count:
        if not (chunk := stream.read(byte_count - len(data))):
            raise EOFError
        data += chunk
    return data
