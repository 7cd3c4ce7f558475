"""Converts the RTP packets of one stream to 16-bit PCM at `RATE_HZ`, with explicit gaps."""

from collections.abc import Hashable
from typing import NamedTuple

import av
import numpy as np
import soxr
from aiortp import RtpPacket

from earmark.audio.formats import RAW_FORMATS, Encoding
from earmark.audio.frames import create_raw_decoder, decode_packet
from earmark.streaming.siprec.sdp import RTP_CLOCK_RATE_HZ
from earmark.streaming.transport import AudioGap
from earmark_core.features.utterance import RATE_HZ

REORDER_TIMEOUT_S = 0.3  # a missing packet is declared lost after this delay
SOURCE_TIMEOUT_S = 0.2  # another source replaces the current one only after it has been silent for this long
MAX_PENDING_PACKETS = 512
MAX_DROPOUT, MAX_MISORDER = 3000, 100  # in packets; beyond them the sequence has restarted (RFC 3550 A.1)
MAX_CLOCK_LEAD_S = 1  # a timestamp gap may exceed the time between the arrivals by this much

type AudioChunk = bytes | AudioGap


class ReceivedPacket(NamedTuple):
    packet: RtpPacket
    encoding: Encoding | None  # None for a key press, comfort noise or another payload without speech
    arrival_s: float


def _subtract_modulo(value: int, reference: int, n_bits: int) -> int:
    """Return the signed difference of two wrapping counters."""
    return (value - reference + 2 ** (n_bits - 1)) % 2**n_bits - 2 ** (n_bits - 1)


class ReorderBuffer:
    """Orders one source's packets and removes duplicates.

    aiortp's jitter buffer cannot be flushed, and declares a packet lost as soon as a later one arrives.
    """

    def __init__(self, first_sequence_number: int) -> None:
        self._highest_index = first_sequence_number  # an index is a sequence number without wraparound
        self._released_index: int | None = None
        self._pending: dict[int, ReceivedPacket] = {}

    def is_in_window(self, sequence_number: int) -> bool:
        return -MAX_MISORDER <= _subtract_modulo(sequence_number, self._highest_index, 16) <= MAX_DROPOUT

    def add_packet(self, received: ReceivedPacket) -> None:
        index = self._highest_index + _subtract_modulo(received.packet.sequence_number, self._highest_index, 16)
        self._highest_index = max(self._highest_index, index)
        if self._released_index is None or index > self._released_index:
            self._pending.setdefault(index, received)

    def release_packets(self, now_s: float) -> list[tuple[int, ReceivedPacket]]:
        """Return the packets that are due, each with the number of packets lost directly before it."""
        released = []
        for index in sorted(self._pending):
            n_lost = 0 if self._released_index is None else index - self._released_index - 1
            is_complete = self._released_index is not None and not n_lost
            is_overdue = now_s - self._pending[index].arrival_s >= REORDER_TIMEOUT_S
            if not (is_complete or is_overdue or len(self._pending) > MAX_PENDING_PACKETS):
                break
            released.append((n_lost, self._pending.pop(index)))
            self._released_index = index
        return released


class PayloadDecoder:
    def __init__(self, encoding: Encoding) -> None:
        self.encoding = encoding
        self._codec = create_raw_decoder(RAW_FORMATS[encoding], None)
        rate_hz = self._codec.sample_rate
        self._resampler = soxr.ResampleStream(rate_hz, RATE_HZ, 1, "int16") if rate_hz != RATE_HZ else None

    def decode_payload(self, payload: bytes) -> bytes:
        if not payload:
            return b""
        frames = decode_packet(self._codec, av.Packet(payload))
        pcm = b"".join(bytes(frame.planes[0])[: 2 * frame.samples] for frame in frames)
        return self._resampler.resample_chunk(np.frombuffer(pcm, np.int16)).tobytes() if self._resampler else pcm

    def flush_samples(self) -> bytes:
        """Return the samples that the resampler delays, so that a gap follows them at the right position."""
        if not self._resampler:
            return b""
        samples = self._resampler.resample_chunk(np.empty(0, np.int16), last=True)
        self._resampler.clear()
        return samples.tobytes()


class Depacketizer:
    """Follows one source at a time, so that two senders' audio is never interleaved."""

    def __init__(self) -> None:
        self._source: Hashable = None
        self._source_arrival_s = -np.inf
        self._buffer = ReorderBuffer(0)
        self._decoder = PayloadDecoder("mulaw")
        self._previous: ReceivedPacket | None = None  # the last decoded packet
        self._is_continuous = False  # whether `_previous` is on the current source's clock
        self._n_lost = 0
        self._chunks: list[AudioChunk] = []

    def add_packet(self, received: ReceivedPacket, sender: Hashable) -> None:
        source, sequence_number = (sender, received.packet.ssrc), received.packet.sequence_number
        if source != self._source or not self._buffer.is_in_window(sequence_number):
            if received.arrival_s - self._source_arrival_s < SOURCE_TIMEOUT_S:
                return
            self._decode_due_packets(np.inf)
            self._source, self._buffer, self._is_continuous = source, ReorderBuffer(sequence_number), False
        self._source_arrival_s = received.arrival_s
        self._buffer.add_packet(received)

    def read_chunks(self, now_s: float) -> list[AudioChunk]:
        self._decode_due_packets(now_s)
        chunks, self._chunks = self._chunks, []
        return chunks

    def flush_chunks(self) -> list[AudioChunk]:
        """Return all remaining audio. The next packet starts a new source."""
        self._decode_due_packets(np.inf)
        self._append_pcm(self._decoder.flush_samples())
        self._source, self._source_arrival_s = None, -np.inf
        return self.read_chunks(np.inf)

    def _decode_due_packets(self, now_s: float) -> None:
        payload = bytearray()  # consecutive packets are decoded together
        for n_lost, received in self._buffer.release_packets(now_s):
            self._n_lost += n_lost
            if not (received.encoding and received.packet.payload):
                continue
            gaps = self._compute_gaps(received)
            if gaps or received.encoding != self._decoder.encoding:
                self._append_pcm(self._decoder.decode_payload(bytes(payload)) + self._decoder.flush_samples())
                payload.clear()
            self._chunks += gaps
            if received.encoding != self._decoder.encoding:
                self._decoder = PayloadDecoder(received.encoding)
            payload += received.packet.payload
            self._previous, self._is_continuous, self._n_lost = received, True, 0
        self._append_pcm(self._decoder.decode_payload(bytes(payload)))

    def _compute_gaps(self, received: ReceivedPacket) -> list[AudioGap]:
        """Split the time since the previous packet into loss and silence. Each codec has one byte per clock tick."""
        if not self._previous:
            return []
        packet_ticks = len(self._previous.packet.payload)
        elapsed_ticks = round((received.arrival_s - self._previous.arrival_s) * RTP_CLOCK_RATE_HZ)
        if self._is_continuous:
            clock_ticks = _subtract_modulo(received.packet.timestamp, self._previous.packet.timestamp, 32)
            elapsed_ticks = min(clock_ticks, elapsed_ticks + MAX_CLOCK_LEAD_S * RTP_CLOCK_RATE_HZ)
        gap_ticks = elapsed_ticks - packet_ticks
        lost_ticks = min(gap_ticks, self._n_lost * packet_ticks) if self._is_continuous else 0
        gaps = ((lost_ticks, True), (gap_ticks - lost_ticks, False))
        return [AudioGap(ticks / RTP_CLOCK_RATE_HZ, is_loss=is_loss) for ticks, is_loss in gaps if ticks > 0]

    def _append_pcm(self, pcm: bytes) -> None:
        if self._chunks and isinstance(last_chunk := self._chunks[-1], bytes):
            self._chunks[-1] = last_chunk + pcm
        elif pcm:
            self._chunks.append(pcm)
