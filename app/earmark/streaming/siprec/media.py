"""The media of a recording session: its streams, and the audio of the one that the rule selects."""

import time
from collections import deque

from earmark.streaming.siprec.depacketizer import AudioChunk, Depacketizer
from earmark.streaming.siprec.messages import Body, SipError
from earmark.streaming.siprec.metadata import RecordingMetadata
from earmark.streaming.siprec.rtp import PortAllocator, RtpReceiver
from earmark.streaming.siprec.rules import Rule
from earmark.streaming.siprec.sdp import LocalDescription, RemoteStream, describe_local_stream, parse_remote_streams
from earmark.streaming.siprec.settings import SiprecSettings

MAX_QUEUED_CHUNKS = 4096


class MediaSession:
    def __init__(
        self, settings: SiprecSettings, ports: PortAllocator, rule: Rule, local_host: str, peer_host: str
    ) -> None:
        self._settings, self._ports, self._rule, self._peer_host = settings, ports, rule, peer_host
        self._local_description = LocalDescription(local_host)
        self._metadata = RecordingMetadata()
        self._streams: list[RemoteStream] = []
        self._receivers: dict[int, RtpReceiver] = {}  # by m-line index
        self._selected: RtpReceiver | None = None  # None on hold
        self._depacketizer = Depacketizer()
        self.chunks: deque[AudioChunk] = deque(maxlen=MAX_QUEUED_CHUNKS)
        self.has_identified_customer = False
        # Whether the customer's stream was replaced by a mixed stream, or by several that qualify.
        self.has_unchecked_audio = False

    @property
    def is_on_hold(self) -> bool:
        return self.has_identified_customer and not self._selected

    @property
    def has_failed(self) -> bool:
        return bool(self._selected and self._selected.has_failed)

    def apply_body(self, body: Body) -> None:
        """Apply new SDP, new metadata or both. After a `SipError`, nothing has changed."""
        metadata = self._metadata
        for document in body.metadata_documents:
            metadata = metadata.merge_document(document)
        streams = self._streams if body.sdp is None else parse_remote_streams(body.sdp)
        if not self._streams and streams:
            self._validate_first_offer(streams, metadata)
        new_receivers = self._create_receivers(streams)
        self.poll_sockets()  # the packets that have arrived belong to the previous state
        self._metadata, self._streams = metadata, streams
        for index, receiver in list(self._receivers.items()):
            if index >= len(streams) or not streams[index].encodings:
                self._receivers.pop(index).close()
            elif streams[index] != receiver.remote:
                receiver.set_remote(streams[index])
        self._receivers |= new_receivers
        self._select_stream()

    def _validate_first_offer(self, streams: list[RemoteStream], metadata: RecordingMetadata) -> None:
        if not (labels := [stream.label for stream in streams if stream.encodings]):
            raise SipError(488, "No stream offers PCMU, PCMA or G722 over RTP, or over SRTP with a supported suite.")
        if all(map(metadata.is_mixed, labels)):
            raise SipError(488, "A mixed stream cannot be verified. Send each participant in a separate stream.")

    def _create_receivers(self, streams: list[RemoteStream]) -> dict[int, RtpReceiver]:
        receivers = {}
        try:
            for index, stream in enumerate(streams):
                if stream.encodings and index not in self._receivers:
                    receivers[index] = RtpReceiver(self._settings, self._ports, stream, self._peer_host)
        except BaseException:
            for receiver in receivers.values():
                receiver.close()
            raise
        return receivers

    def _select_stream(self) -> None:
        receivers = self._receivers.values()
        label = self._rule.select_stream((receiver.remote.label for receiver in receivers), self._metadata)
        self.has_identified_customer |= label is not None
        selected = next((entry for entry in receivers if entry.remote.label == label and entry.remote.is_sending), None)
        if selected is not self._selected:
            self.chunks += self._depacketizer.flush_chunks()
            self._selected = selected
        self.has_unchecked_audio = self.is_on_hold and any(
            receiver.remote.is_sending and self._rule.may_have_customer(receiver.remote.label, self._metadata)
            for receiver in receivers
        )

    def describe_streams(self, *, is_offer: bool) -> str:
        """Return the local SDP. An offer asks for held streams too, so that the answer can resume them."""
        media = []
        for index, stream in enumerate(self._streams):
            receiver = self._receivers.get(index)
            crypto = receiver.srtp.format_local_attribute() if receiver and receiver.srtp else None
            is_receiving = self._rule.can_select(stream.label) and (is_offer or stream.is_sending)
            media.append(
                describe_local_stream(stream, receiver.port if receiver else 0, crypto, is_receiving=is_receiving)
            )
        return self._local_description.serialize_streams(media)

    def poll_sockets(self) -> None:
        """Append the customer's new audio to `chunks`. The other streams' packets are discarded without decoding."""
        for receiver in self._receivers.values():
            packets = receiver.read_packets()
            if receiver is self._selected:
                for received, sender in packets:
                    self._depacketizer.add_packet(received, sender)
        self.chunks += self._depacketizer.read_chunks(time.monotonic())

    def flush_audio(self) -> None:
        self.poll_sockets()
        self.chunks += self._depacketizer.flush_chunks()

    def close(self) -> None:
        self._selected = None
        while self._receivers:
            self._receivers.popitem()[1].close()
