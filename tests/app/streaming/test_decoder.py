from itertools import pairwise

import numpy as np
import pytest

from earmark.audio.decode import decode_audio
from earmark.audio.formats import RAW_FORMATS, AudioOptions
from earmark.streaming.decoder import StreamDecoder
from earmark_core.features.utterance import RATE_HZ
from tests.harness import stream_decoding


def decode_chunks(options, chunks):
    decoder = StreamDecoder(options)
    return stream_decoding.decode_stream(decoder, chunks)


@pytest.mark.parametrize("encoding", RAW_FORMATS)
def test_a_stream_decodes_as_an_upload_for_any_chunking(encoding, rng):
    options = AudioOptions(encoding=encoding, sample_rate=RATE_HZ)
    data = rng.normal(0, 0.1, 6000).astype("<f4").tobytes() if encoding == "f32le" else rng.bytes(23999)
    if encoding == "gsm":
        data = bytes(0xD0 if offset % 33 == 0 else byte for offset, byte in enumerate(data))  # each frame's signature
    boundaries = [0, *sorted(rng.integers(0, len(data), 200)), len(data)]
    expected = decode_chunks(options, [data])
    actual = decode_chunks(options, (data[start:end] for start, end in pairwise(boundaries)))
    assert [block.tobytes() for block in expected] == [block.tobytes() for block in actual]
    assert len(expected[1]) == pytest.approx(RATE_HZ / 4, rel=0.3)
    upload = decode_audio(data, options)
    if upload.rate_hz == RATE_HZ:
        np.testing.assert_array_equal(np.concatenate(expected), upload.samples)
    else:
        assert sum(map(len, expected)) == round(upload.seconds * RATE_HZ)
