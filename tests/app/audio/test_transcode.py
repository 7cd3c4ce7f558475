"""Conversion of uploads for playback."""

import io
import wave

import numpy as np
import pytest

from earmark.audio.transcode import encode_mono_wav
from tests.harness.audio_files import build_multipart_files


def read_wav_samples(content):
    with wave.open(io.BytesIO(content)) as reader:
        assert (reader.getnchannels(), reader.getsampwidth(), reader.getframerate()) == (1, 2, 8000)
        assert len(content) == 44 + 2 * reader.getnframes()
    return np.frombuffer(content, "<i2", offset=44) / 32767


def test_mixed_channels_neither_cancel_nor_clip():
    samples = np.sin(np.arange(800) * np.pi / 4)
    content = encode_mono_wav([[0.2 * samples, -0.2 * samples], [0.8 * samples, 0.8 * samples]])
    assert read_wav_samples(content) == pytest.approx(np.concatenate([0.4 * samples, samples]), abs=1e-4)


def test_telephony_formats_are_transcoded_on_the_same_time_axis(http, shared, problem):
    def transcode_file(name):
        return http.post("/v1/transcode", files=build_multipart_files((shared / "audio-forms" / name).read_bytes()))

    expected = read_wav_samples(transcode_file("pcm16-8k.wav").content)
    for name in ("ASTERISK.WAV", "nist.sph", "extensible-24bit-48k-stereo.wav"):
        actual = read_wav_samples(transcode_file(name).content)
        n_samples = min(len(actual), len(expected))
        assert np.corrcoef(actual[:n_samples], expected[:n_samples])[0, 1] > 0.9, name
    assert problem(transcode_file("error-page.wav")) == (422, "unreadable_audio")
