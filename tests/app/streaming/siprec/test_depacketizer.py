import numpy as np
import pytest
from aiortp import RtpPacket

from earmark.audio.decode import decode_audio
from earmark.audio.formats import AudioOptions
from earmark.streaming.siprec.depacketizer import Depacketizer, ReceivedPacket
from earmark.streaming.transport import AudioGap
from tests.harness.siprec import G722, PACKET_SECONDS, PCMA, PCMU, build_packets, encode_payload, simulate_network

ENCODINGS = {PCMU: "mulaw", PCMA: "alaw", G722: "g722"}
TONE = 0.25 * np.sin(2 * np.pi * 440 * np.arange(16000) / 8000)
TONE_PCM = (32768 * TONE).astype("<i2").tobytes()


def depacketize_packets(arrivals):
    depacketizer, chunks = Depacketizer(), []
    for arrival_s, data in arrivals:
        packet = RtpPacket.parse(data)
        depacketizer.add_packet(ReceivedPacket(packet, ENCODINGS.get(packet.payload_type), arrival_s), "sender")
        chunks += depacketizer.read_chunks(arrival_s)
    return chunks + depacketizer.flush_chunks()


def to_samples(chunks):
    pcm = b"".join(chunk if isinstance(chunk, bytes) else bytes(2 * round(8000 * chunk.seconds)) for chunk in chunks)
    return np.frombuffer(pcm, "<i2") / 32768


def pace_packets(packets, start_s=0):
    return [(start_s + PACKET_SECONDS * index, packet) for index, packet in enumerate(packets)]


def get_gaps(chunks):
    return [chunk for chunk in chunks if isinstance(chunk, AudioGap)]


@pytest.mark.parametrize("seed", range(5))
def test_reordered_and_duplicated_packets_give_the_audio_with_gaps_at_the_losses(seed):
    payload = encode_payload(TONE_PCM)
    packets = build_packets(payload)
    arrivals = simulate_network(packets, 0.1, 0.25, np.random.default_rng(seed))
    is_delivered = np.repeat([packet in {data for _, data in arrivals} for packet in packets], 160)
    expected = decode_audio(payload, AudioOptions(encoding="mulaw")).to_telephone_rate() * is_delivered
    first, last = np.flatnonzero(is_delivered)[[0, -1]]
    chunks = depacketize_packets(sorted(arrivals + [(arrival_s + 0.5, packet) for arrival_s, packet in arrivals[::7]]))
    np.testing.assert_array_equal(to_samples(chunks), expected[first : last + 1])
    assert all(gap.is_loss for gap in get_gaps(chunks))


def test_the_codec_can_change_within_a_call():
    packets = [
        packet
        for index, payload_type in enumerate([PCMU, G722, PCMA])
        for packet in build_packets(encode_payload(TONE_PCM, payload_type), payload_type, 100 * index)
    ]
    for segment in to_samples(depacketize_packets(pace_packets(packets))).reshape(3, 16000):
        amplitudes = np.abs(np.fft.rfft(segment)) / 8000
        assert (amplitudes.argmax() / 2, amplitudes.max()) == (440, pytest.approx(0.25, abs=0.01))


def test_key_presses_and_suppressed_silence_are_not_loss():
    packets = build_packets(bytes(1600)) + build_packets(bytes(800), 101, 10) + build_packets(bytes(160), PCMU, 15)
    assert get_gaps(depacketize_packets(pace_packets(packets))) == [AudioGap(0.1, is_loss=False)]


def test_a_timestamp_jump_is_limited_by_the_arrival_times():
    packets = [RtpPacket(PCMU, 0, index, index * 10**9, 1, bytes(160)).serialize() for index in range(2)]
    assert get_gaps(depacketize_packets(pace_packets(packets))) == [AudioGap(1, is_loss=False)]


@pytest.mark.parametrize("second_source", [{"ssrc": 2}, {"first_index": 20000}])
def test_another_source_is_followed_only_after_the_first_has_stopped(second_source):
    first = pace_packets(build_packets(b"\x90" * 8000))  # positive samples
    second = pace_packets(build_packets(b"\x10" * 16000, **second_source), start_s=0.01)  # negative samples
    signs = np.sign(to_samples(depacketize_packets(sorted(first + second))))
    assert (signs[:8000] == 1).all()
    assert (signs[8000:] <= 0).all()
    assert (signs[-6000:] == -1).all()
