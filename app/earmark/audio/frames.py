"""Demuxing and decoding of untrusted bytes with PyAV, restricted to the allowlists."""

import io
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import av
from av.container import InputContainer

from earmark.audio.encoding_validation import EncodingValidator
from earmark.audio.formats import DECODERS, DEMUXERS, MAX_CHANNELS, RAW_FORMATS, AudioOptions, RawFormat
from earmark.audio.headers import has_oversized_mp4_index, has_understated_data_size, repair_aiff_sizes
from earmark.base.errors import ApiError, ErrorCode

_CONTAINER_OPTIONS = {
    "format_whitelist": DEMUXERS,
    "codec_whitelist": DECODERS,
    "protocol_whitelist": "none",
    "max_streams": "64",
}
_DECODER_OPTIONS = {"max_samples": str(2**23)}  # per frame
# Thresholds on FFmpeg's format probe score, which ranges from 0 to 100.
_PLAUSIBLE_SCORE = 25
_CERTAIN_SCORE = 51
# Demuxers whose files store timestamps. A player's clock starts at timestamp 0, or at the file's first timestamp.
_ZERO_BASED_DEMUXERS = ("mov", "matroska")
_START_BASED_DEMUXERS = ("ogg", "mpegts", "mpeg", "flv", "asf")


class DecodedPacket(NamedTuple):
    track_index: int
    frames: list[av.AudioFrame]  # empty for a corrupt packet
    start_seconds: float | None = None  # the time that a player shows, if the container stores it


type Packets = Iterator[DecodedPacket]


def make_unreadable_error(cause: str, hint: str = "Send WAV, FLAC, MP3, M4A, Ogg or WebM.") -> ApiError:
    return ApiError(ErrorCode.UNREADABLE_AUDIO, f"{cause} {hint}")


def read_packets(data: bytes, options: AudioOptions) -> Packets:
    if not data:
        raise make_unreadable_error("The audio is empty.", "Send the file's bytes.")
    if container := _open_container(data, has_declared_encoding=options.encoding is not None):
        with container:
            yield from _read_container_packets(container, is_big_endian_wav=data.startswith(b"RIFX"))
    elif options.encoding:
        yield from _read_raw_packets(data, RAW_FORMATS[options.encoding], options.sample_rate)
    elif data.lstrip()[:1] in (b"<", b"{") and data[:256].isascii():
        raise make_unreadable_error("The file is text, possibly a saved error page.", "Check how it was downloaded.")
    else:
        raise make_unreadable_error(
            "The audio format is not recognized, or its header is damaged.",
            "Send WAV, FLAC, MP3, M4A, Ogg or WebM; for headerless audio, set `encoding` and `sample_rate`.",
        )


def _open_container(data: bytes, has_declared_encoding: bool) -> InputContainer | None:
    """Open `data` as a container, or return None if no format matches.

    Headerless audio can resemble a container, so `has_declared_encoding` requires a higher probe score.
    """
    container_options = dict(_CONTAINER_OPTIONS)
    has_id3_tag = data.startswith(b"ID3")
    if data.startswith(b"RIFF") and data[8:12] == b"WAVE":
        # Disable probing 16-bit PCM for embedded surround streams, which costs more than decoding it.
        container_options |= {
            "max_probe_packets": "0",
            "max_size": "4096",
            "ignore_length": str(int(has_understated_data_size(data))),
        }
    elif data.startswith(b"FORM"):
        data = repair_aiff_sizes(data)
    elif has_oversized_mp4_index(data):
        raise make_unreadable_error(
            "The MP4 index lists more samples than fit in the file: it is damaged or truncated."
        )
    elif has_declared_encoding and not has_id3_tag:
        container_options["formatprobesize"] = "16384"
    try:
        container = av.open(io.BytesIO(data), "r", container_options=container_options)
    except av.FFmpegError, ValueError, OverflowError:  # BytesIO raises the last two for invalid offsets
        return None
    if has_id3_tag or container.probe_score >= (_CERTAIN_SCORE if has_declared_encoding else _PLAUSIBLE_SCORE):
        return container
    container.close()
    return None


def _read_container_packets(container: InputContainer, *, is_big_endian_wav: bool) -> Packets:
    if not container.streams.audio:
        raise make_unreadable_error("The file has no audio track.")
    allowed_decoders = DECODERS.split(",")
    streams = [
        stream
        for stream in container.streams.audio
        if stream.codec_context and stream.codec_context.name in allowed_decoders
    ]
    if not streams:
        raise make_unreadable_error("The file's audio codec is not supported.")
    if sum(max(stream.codec_context.channels, 1) for stream in streams) > MAX_CHANNELS:
        raise make_channel_count_error()
    decoders = {stream.index: stream.codec_context for stream in streams}
    if is_big_endian_wav:
        decoders = {index: _create_big_endian_decoder(decoder) for index, decoder in decoders.items()}
    for decoder in decoders.values():
        _limit_decoder(decoder)
    validators = {
        index: EncodingValidator(decoder.name, decoder.channels, "Correct the file's header, or convert it again.")
        for index, decoder in decoders.items()
    }
    origin_seconds = _get_origin_seconds(container)
    with suppress(av.FFmpegError):  # a truncated file yields the packets before the truncation
        for packet in container.demux(*streams):
            index, start_seconds = packet.stream_index, None
            if packet.size:
                validators[index].add_bytes(packet)
            frames = decode_packet(decoders[index], packet)
            if origin_seconds is not None and frames and frames[0].pts is not None and packet.time_base:
                start_seconds = frames[0].pts * float(packet.time_base) - origin_seconds
            yield DecodedPacket(index, frames, start_seconds)
    for validator in validators.values():
        validator.validate_encoding()


def _get_origin_seconds(container: InputContainer) -> float | None:
    demuxer = container.format.name.partition(",")[0]
    if demuxer in _START_BASED_DEMUXERS and container.start_time is not None:
        return container.start_time / av.time_base
    return 0.0 if demuxer in _ZERO_BASED_DEMUXERS else None


def _create_big_endian_decoder(decoder: av.AudioCodecContext) -> av.AudioCodecContext:
    """FFmpeg parses the header of a RIFX file as big-endian, but selects a little-endian PCM decoder."""
    name = decoder.name.removesuffix("le") + "be"
    if name not in DECODERS.split(","):
        return decoder
    big_endian_decoder = av.CodecContext.create(name, "r")
    assert isinstance(big_endian_decoder, av.AudioCodecContext)
    big_endian_decoder.sample_rate, big_endian_decoder.layout = decoder.sample_rate, decoder.layout
    return big_endian_decoder


def make_channel_count_error() -> ApiError:
    return make_unreadable_error(
        f"The file has more than {MAX_CHANNELS} audio channels.", "Send only the speaker's channel."
    )


def create_raw_decoder(raw_format: RawFormat, declared_rate_hz: int | None) -> av.AudioCodecContext:
    rate_hz = raw_format.rate_hz if raw_format.rate_is_fixed else declared_rate_hz or raw_format.rate_hz
    if rate_hz is None:
        raise make_unreadable_error("Headerless linear PCM has no default rate.", "Set `sample_rate` with `encoding`.")
    decoder = av.CodecContext.create(raw_format.decoder, "r")
    assert isinstance(decoder, av.AudioCodecContext)
    decoder.sample_rate, decoder.layout = rate_hz, "mono"
    _limit_decoder(decoder, bits_per_coded_sample=str(raw_format.bits_per_coded_sample))
    return decoder


def _read_raw_packets(data: bytes, raw_format: RawFormat, declared_rate_hz: int | None) -> Packets:
    decoder = create_raw_decoder(raw_format, declared_rate_hz)
    packet_bytes = 4096 * raw_format.frame_bytes
    aligned_bytes = len(data) - len(data) % raw_format.frame_bytes
    validator = EncodingValidator(raw_format.decoder)
    for start in range(0, aligned_bytes, packet_bytes):
        payload = data[start : min(start + packet_bytes, aligned_bytes)]
        validator.add_bytes(payload)
        yield DecodedPacket(0, decode_packet(decoder, av.Packet(payload)))
    validator.validate_encoding()


def _limit_decoder(decoder: av.AudioCodecContext, **options: str) -> None:
    decoder.thread_count = 1
    decoder.options = {**_DECODER_OPTIONS, **options}


def decode_packet(decoder: av.AudioCodecContext, packet: av.Packet[Any]) -> list[av.AudioFrame]:
    try:
        return decoder.decode(packet)
    except av.FFmpegError:
        return []
