import socket
import struct
import uuid

import pytest

from earmark.base.errors import ApiError
from earmark.streaming.audiosocket import FrameValidator


def validate_frames(rate_hz, byte_count, intervals_ms):
    validator, arrival_time_s = FrameValidator(rate_hz), 0
    for index in range(100):
        arrival_time_s += intervals_ms[index % len(intervals_ms)] / 1000
        validator.validate_frame(byte_count, arrival_time_s)


@pytest.mark.parametrize("byte_count", [160, 640, 1920, 20, 33], ids=["g711", "slin16", "slin48", "g729", "gsm"])
def test_another_codec_at_20_ms_is_rejected(byte_count):
    with pytest.raises(ApiError, match=rf"{byte_count} bytes.*c\(slin\)"):
        validate_frames(8000, byte_count, [18, 22, 20, 20, 31, 19, 20, 21, 17, 20])


@pytest.mark.parametrize(
    ("rate_hz", "byte_count", "intervals_ms"),
    [
        (8000, 320, [20]),
        (16000, 640, [20]),
        (8000, 160, [10]),
        (8000, 160, [0, 20]),
        (8000, 480, [20, 40]),
        (8000, 640, [40]),
        (8000, 640, [0]),
        (8000, 16000, [20]),
    ],
)
def test_linear_pcm_is_accepted_at_any_packet_time_and_in_bursts(rate_hz, byte_count, intervals_ms):
    validate_frames(rate_hz, byte_count, intervals_ms)


def test_a_gsm_frame_ends_the_call(stream_client, deployment):
    call = stream_client.client.register_call(stream_client.name)
    with socket.create_connection(("127.0.0.1", int(deployment.environment["EARMARK_AUDIOSOCKET_PORT"])), 60) as peer:
        peer.sendall(struct.pack(">BH16sBH33x", 0x01, 16, uuid.UUID(call["token"]).bytes, 0x10, 33))
        assert stream_client.wait_until_ended(call["call_id"])["ended_by"] == "misdeclared_audio"
