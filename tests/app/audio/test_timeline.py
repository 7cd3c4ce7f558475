import io

import av
import numpy as np
import pytest

from earmark.audio.decode import decode_audio, decode_blocks
from earmark.audio.formats import AudioOptions
from tests.harness.audio_files import synthesize_speech


def encode_bursts(*start_seconds_by_track):
    """Return a Matroska file whose tracks have a second of audio at each start time, and no packets in between."""
    samples = (synthesize_speech()[None, :8000] * 32768).astype(np.int16)
    with av.open(file := io.BytesIO(), "w", "matroska") as container:
        streams = [container.add_stream("pcm_s16le", 8000, layout="mono") for _ in start_seconds_by_track]
        bursts = [(start, index) for index, starts in enumerate(start_seconds_by_track) for start in starts]
        for start_seconds, index in sorted(bursts):
            frame = av.AudioFrame.from_ndarray(samples, "s16", "mono")
            frame.sample_rate, frame.pts = 8000, 8000 * start_seconds
            container.mux(streams[index].encode(frame))
    return file.getvalue()


def find_audible_seconds(waveform):
    return np.unique(np.flatnonzero(waveform.samples) // waveform.rate_hz).tolist()


@pytest.mark.parametrize("block_seconds", [None, 4])
def test_tracks_keep_their_timestamps(block_seconds):
    expected = [list(range(30)), [2, 3, 17, 29]]
    actual = [[], []]
    for index, waveforms in enumerate(decode_blocks(encode_bursts(*expected), AudioOptions(), 600, block_seconds)):
        for seconds, waveform in zip(actual, waveforms, strict=True):
            seconds += [index * (block_seconds or 0) + second for second in find_audible_seconds(waveform)]
    assert actual == expected


def test_inserted_silence_is_bounded():
    waveform = decode_audio(encode_bursts([0, 21, 10**6, 10**6 + 3, 10**6 + 24]), max_seconds=60)
    assert find_audible_seconds(waveform) == [0, 21, 22, 25, 26]


@pytest.mark.parametrize("name", ["audio-starts-late.mp4", "muted-gap.webm"])
@pytest.mark.parametrize("block_seconds", [None, 3])
def test_audio_is_where_a_player_shows_it(name, block_seconds, shared):
    path = shared / "hard-cases" / name
    blocks = [block for (block,) in decode_blocks(path.read_bytes(), AudioOptions(), 600, block_seconds)]
    power = np.concatenate([block.samples for block in blocks]) ** 2
    times = np.arange(len(power)) / blocks[0].rate_hz
    turns = [map(float, line.split()[3:5]) for line in path.with_suffix(".rttm").read_text().splitlines()]
    in_turn = np.any([(times >= start) & (times < start + duration) for start, duration in turns], axis=0)
    assert power[in_turn].sum() > 0.99 * power.sum()
