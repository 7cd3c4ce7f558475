"""The memory that the decoded files of a request hold."""

import io
import tracemalloc
from dataclasses import replace

import numpy as np
from fastapi import UploadFile

from earmark.audio import upload
from earmark.audio.decode import decode_audio
from earmark.audio.formats import AudioOptions
from earmark.audio.storage import compute_content_hash, encode_flac


def test_long_request_retains_less_than_its_samples_and_stores_the_same_audio(voices, monkeypatch):
    monkeypatch.setattr(upload, "MAX_UNCOMPRESSED_SECONDS", 0)
    files = [path.read_bytes() for path in voices["alto"]]
    expected_waveforms = [decode_audio(data) for data in files]
    expected_utterances = [waveform.get_utterance() for waveform in expected_waveforms]
    uploads = [UploadFile(io.BytesIO(data)) for data in files]

    tracemalloc.start()
    waveforms = upload.read_waveforms(uploads, AudioOptions())
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert retained_bytes < sum(waveform.samples.nbytes for waveform in expected_waveforms)
    assert all(upload_file.file.closed for upload_file in uploads)
    for actual, expected, utterance in zip(waveforms, expected_waveforms, expected_utterances, strict=True):
        assert (actual.seconds, compute_content_hash(actual)) == (expected.seconds, compute_content_hash(expected))
        assert encode_flac(actual) == encode_flac(expected)
        assert np.array_equal(actual.get_utterance().samples, utterance.samples)
        assert np.allclose(actual.samples, expected.samples, atol=2**-15)
    assert replace(waveforms[0], samples=np.zeros(16000, np.float32)).get_utterance().seconds == 0
