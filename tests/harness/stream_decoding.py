"""Runs a `StreamDecoder` as a live call does, but in the calling thread."""

from collections.abc import Iterable

from earmark.streaming.decoder import StreamDecoder
from earmark_core.arrays import Floats


def decode_stream(decoder: StreamDecoder, chunks: Iterable[bytes]) -> list[Floats]:
    """Decode and validate each block of `chunks`, and then the end of the stream."""
    blocks = []
    for payload in (payload for chunk in chunks for payload in decoder.split_blocks(chunk)):
        blocks.append(decoder.decode_block(payload))
        decoder.validate_audio()
    blocks.append(decoder.decode_block(decoder.take_block(), is_last=True))
    decoder.validate_audio(is_last=True)
    return blocks
