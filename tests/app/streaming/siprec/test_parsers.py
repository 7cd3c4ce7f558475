"""Known answers and seeded fuzzing for everything that reads a peer's bytes. No socket is used."""

import asyncio
import base64
import re
from contextlib import suppress

import numpy as np
import pytest
from aiosipua import SipMessage
from pylibsrtp import Policy, Session

from earmark.streaming.siprec.messages import SipError, read_message, split_body, stamp_via
from earmark.streaming.siprec.metadata import MAX_ENTRIES, RecordingMetadata
from earmark.streaming.siprec.rules import Rule, to_call_id
from earmark.streaming.siprec.sdp import LocalDescription, describe_local_stream, parse_remote_streams
from earmark.streaming.siprec.srtp import CRYPTO_SUITES, SrtpContext, parse_crypto_attribute
from tests.harness.siprec import AGENT_ADDRESS, CUSTOMER_ADDRESS, build_body, build_metadata, build_sdp, mutate_text

CRYPTO = f"1 AES_CM_128_HMAC_SHA1_80 inline:{'A' * 40}|2^20|1:4"
CUSTOMER_RULE = Rule(group="calls", customer=r"^sip:\+")
DRAFT_METADATA = b"""<recording_metadata xmlns="urn:ietf:params:xml:ns:siprec"><dataMode>complete</dataMode>
<participant id="a"><aor>sip:7</aor><send><id>x</id></send></participant>
<participant id="b"><aor>sip:+1555</aor><send><id>y</id></send></participant>
<stream id="x"><label>1</label></stream><stream id="y"><label>2</label><mode>separate</mode></stream>
</recording_metadata>"""
TRANSFER_METADATA = b"""<recording><datamode>partial</datamode>
<participant participant_id="new"><nameID aor="sip:agent8@bank.example"/></participant>
<participantsessionassoc participant_id="p1"><disassociate-time>2026-01-01T00:00:00Z</disassociate-time>
</participantsessionassoc><participantstreamassoc participant_id="new"><send>s2</send></participantstreamassoc>
</recording>"""


def read_metadata(*documents):
    metadata = RecordingMetadata()
    for document in documents:
        metadata = metadata.merge_document(document)
    return metadata


def generate_mutations(data, count):
    rng = np.random.default_rng(0)
    return (mutate_text(data, rng) for _ in range(count))


@pytest.mark.parametrize(
    ("selector", "document", "expected_label"),
    [
        ({"customer": r"^sip:\+"}, build_metadata().encode(), "1"),
        ({"agent": "@bank"}, build_metadata({AGENT_ADDRESS: "1", CUSTOMER_ADDRESS: "2"}).encode(), "2"),
        ({"agent": "matches nobody"}, build_metadata().encode(), None),
        ({"agent": "@bank"}, b"<recording/>", None),
        ({"label": 2}, b"<recording/>", "2"),
        ({"customer": r"^sip:\+"}, DRAFT_METADATA, "2"),
        ({"label": 2}, DRAFT_METADATA.replace(b"separate", b"mixed"), None),
    ],
    ids=range(7),
)
def test_a_rule_selects_one_unmixed_stream(selector, document, expected_label):
    assert Rule(group="calls", **selector).select_stream("12", read_metadata(document)) == expected_label


def test_partial_metadata_updates_the_snapshot_and_complete_metadata_replaces_it():
    metadata = read_metadata(build_metadata().encode(), TRANSFER_METADATA)
    assert [metadata.get_sender_addresses(label) for label in "12"] == [[CUSTOMER_ADDRESS], ["sip:agent8@bank.example"]]
    assert metadata.merge_document(b"<recording/>") == RecordingMetadata()


def test_metadata_is_bounded():
    with pytest.raises(SipError, match="more than"):
        read_metadata(build_metadata({f"sip:{index}": "1" for index in range(MAX_ENTRIES + 1)}).encode())
    assert read_metadata(b"<a>" * 9000 + b"</a>" * 9000) == RecordingMetadata()


def test_the_answer_has_every_m_line_in_order():
    offer = "v=0\r\na=inactive\r\nm=video 5 RTP/AVP 31\r\nm=audio 7 RTP/AVP 18 96 0\r\na=rtpmap:96 pcma/8000\r\n"
    video, audio = parse_remote_streams(offer)
    assert (video.encodings, audio.encodings, audio.label) == ({}, {96: "alaw", 0: "mulaw"}, "2")
    media = [
        describe_local_stream(stream, port, None, is_receiving=stream.is_sending)
        for stream, port in [(video, 0), (audio, 2)]
    ]
    lines = LocalDescription("::1").serialize_streams(media).split("\r\n")
    assert lines[3] == "c=IN IP6 ::1"
    assert lines[5:] == [
        *("m=video 0 RTP/AVP 31", "m=audio 2 RTP/AVP 96 0"),
        *("a=rtpmap:96 pcma/8000", "a=rtpmap:0 PCMU/8000", "a=inactive", ""),
    ]


def test_srtp_matches_the_reference_vector_of_libsrtp():
    key = bytes.fromhex("e1f97a0d3e018be0d64fa32c06de41390ec675ad498afeebb6960b3aabe6")
    attribute = parse_crypto_attribute(f"1 AES_CM_128_HMAC_SHA1_80 inline:{base64.b64encode(key).decode()}")
    header = bytes.fromhex("800f1234decafbadcafebabe")
    packet = header + bytes.fromhex("4e55dc4ce79978d88ca4d215949d2402b78d6acc99ea179b8dbb")
    assert SrtpContext(attribute, None).unprotect_rtp(packet) == header + b"\xab" * 16


@pytest.mark.parametrize(("name", "tag_bytes"), list(zip(CRYPTO_SUITES, [10, 4, 0, 0], strict=True)))
def test_each_srtp_suite_works_with_a_key_identifier(name, tag_bytes):
    key, packet = bytes(range(CRYPTO_SUITES[name].key_bytes)), b"\x80" + bytes(171)
    protected = Session(Policy(key, Policy.SSRC_ANY_OUTBOUND, srtp_profile=CRYPTO_SUITES[name].profile)).protect(packet)
    tag_start = len(protected) - tag_bytes
    context = SrtpContext(parse_crypto_attribute(f"1 {name} inline:{base64.b64encode(key).decode()}|1:2"), None)
    assert context.unprotect_rtp(protected[:tag_start] + b"\0\1" + protected[tag_start:]) == packet


@pytest.mark.parametrize(
    ("via", "expected_port"), [("sbc.example:5070;rport", 4000), ("sbc.example:5070", 5070), ("sbc.example", 5060)]
)
def test_responses_go_to_the_senders_host(via, expected_port):
    request = SipMessage.parse(f"OPTIONS sip:a SIP/2.0\r\nv: SIP/2.0/UDP {via};received=other.example\r\n\r\n")
    assert stamp_via(request, ("127.0.0.1", 4000)) == ("127.0.0.1", expected_port)


def test_fuzzed_metadata_is_read_or_rejected():
    documents = (
        b'<?xml version="1.0" encoding="UTF-8"?>' + build_metadata().encode(),
        DRAFT_METADATA,
        TRANSFER_METADATA,
    )
    labels = set()
    for mutation in (mutation for document in documents for mutation in generate_mutations(document, 1000)):
        with suppress(SipError):
            labels.add(CUSTOMER_RULE.select_stream("12", read_metadata(documents[0], mutation)))
    assert labels == {"1", "2", None}


def test_fuzzed_offers_get_a_parseable_answer_or_are_rejected():
    n_answers = 0
    for mutation in generate_mutations(build_sdp(crypto=CRYPTO).encode(), 2000):
        try:
            streams = parse_remote_streams(mutation.decode(errors="replace"))
        except SipError:
            continue
        media = []
        for stream in streams:
            crypto = stream.crypto and SrtpContext(stream.crypto, None).format_local_attribute()
            media.append(describe_local_stream(stream, 2 if stream.encodings else 0, crypto, is_receiving=True))
        answer = parse_remote_streams(LocalDescription("127.0.0.1").serialize_streams(media))
        assert [stream.encodings for stream in answer] == [stream.encodings for stream in streams]
        n_answers += 1
    assert n_answers > 500


def test_fuzzed_bodies_are_split_or_rejected():
    content_type, body = build_body(build_sdp(), build_metadata())
    n_split = 0
    for mutation in generate_mutations(f"Content-Type: {content_type}\r\n\r\n{body}".encode(), 1500):
        with suppress(SipError):
            n_split += bool(split_body(SipMessage.parse(b"INVITE sip:a SIP/2.0\r\n" + mutation)).sdp)
    assert n_split > 500


def test_fuzzed_streams_are_framed_or_rejected():
    message = b"INFO sip:a SIP/2.0\r\nl : 5\r\nVia: a\r\n\r\nhello"

    async def read_first_message(data):
        reader = asyncio.StreamReader()
        reader.feed_data(data + message)
        reader.feed_eof()
        return await read_message(reader, await reader.readexactly(1))

    async def run_fuzzer():
        assert await read_first_message(message) == message
        for mutation in generate_mutations(message, 2000):
            with suppress(ValueError, asyncio.IncompleteReadError):
                assert (mutation + message).startswith(await read_first_message(mutation))

    asyncio.run(run_fuzzer())


def test_any_header_value_gives_a_valid_call_id():
    for mutation in filter(None, generate_mutations(b"a84b4c76e66710@pc33.example", 1000)):
        assert re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.:@+=-]{0,127}", to_call_id(mutation.decode(errors="replace")))
