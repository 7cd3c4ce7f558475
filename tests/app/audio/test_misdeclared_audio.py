from itertools import permutations

import numpy as np
import pytest
import soxr

from earmark.audio.decode import decode_audio, decode_blocks
from earmark.audio.formats import AudioOptions
from earmark.audio.waveform import require_speech
from earmark.base.errors import ApiError
from earmark.streaming.decoder import StreamDecoder
from tests.harness import stream_decoding
from tests.harness.audio_files import encode_audio

ENCODINGS = ("mulaw", "alaw", "s16le", "s16be", "s32le", "f32le")


@pytest.fixture(scope="module")
def clips(shared):
    """4 s of 20 real and simulated calls at 8 kHz."""
    directories = "bank/same-day", "calls/landline", "calls/mobile", "calls/enrol"
    path_lists = [sorted((shared / "speech" / directory).glob("*/*")) for directory in directories]
    paths = [path for paths in path_lists for path in paths[:: len(paths) // 5][:5]]
    return [decode_audio(path.read_bytes()).samples[:32000] for path in paths]


def encode_headerless(samples, encoding):
    return encode_audio(samples, container_format=encoding, codec=f"pcm_{encoding}")


def decode_upload(data, options):
    require_speech(decode_audio(data, options))


def decode_recording(data, options):
    list(decode_blocks(data, options, 600, 120))


def decode_stream(data, options):
    decoder = StreamDecoder(options)
    stream_decoding.decode_stream(decoder, [data])


def get_error_detail(decode, data, **options):
    """Return the detail of the `misdeclared_audio` error, or an empty string if there is no error."""
    try:
        decode(data, AudioOptions(**options))
    except ApiError as error:
        assert (error.status, error.code) == (422, "misdeclared_audio")  # noqa: PT017
        return error.detail
    return ""


@pytest.mark.parametrize("decode", [decode_upload, decode_stream])
def test_wrong_encoding_is_rejected_with_the_true_one(decode, clips):
    for samples in clips:
        payloads = {encoding: encode_headerless(samples, encoding) for encoding in ENCODINGS}
        for actual, declared in permutations(ENCODINGS, 2):
            detail = get_error_detail(decode, payloads[actual], encoding=declared, sample_rate=8000)
            assert f"`encoding={actual}`" in detail, (actual, declared)


@pytest.mark.parametrize("decode", [decode_upload, decode_stream])
@pytest.mark.parametrize("gain", [0.03, 1, 30])
def test_correct_declaration_is_accepted_at_any_level(decode, gain, clips):
    for index, samples in enumerate(clips):
        encoding = ENCODINGS[index % len(ENCODINGS)]
        data = encode_headerless(np.clip(gain * samples, -1, 1), encoding)
        assert get_error_detail(decode, data, encoding=encoding, sample_rate=8000) == ""


@pytest.mark.parametrize("n_channels", [1, 2])
@pytest.mark.parametrize(("actual", "declared"), [("mulaw", "s16le"), ("alaw", "mulaw"), ("s16be", "s16le")])
def test_wrong_wav_header_is_rejected(actual, declared, n_channels, clips):
    channels = clips[:n_channels]
    wav = encode_audio(channels, codec=f"pcm_{declared}")
    data = wav[: wav.index(b"data") + 4] + b"\xff" * 4 + encode_headerless(channels, actual)
    for decode in (decode_upload, decode_recording):
        detail = get_error_detail(decode, data)
        assert f"(`{actual}`)" in detail
        assert "header" in detail


@pytest.mark.parametrize("decode", [decode_upload, decode_recording, decode_stream])
@pytest.mark.parametrize(("actual_hz", "declared_hz"), [(8000, 16000), (16000, 8000)])
def test_wrong_sample_rate_is_rejected_with_the_true_one(decode, actual_hz, declared_hz, clips):
    payloads = [encode_headerless(soxr.resample(samples, 8000, actual_hz), "s16le") for samples in clips]
    details = [get_error_detail(decode, data, encoding="s16le", sample_rate=declared_hz) for data in payloads]
    assert sum(f"sample rate may be {actual_hz} Hz" in detail for detail in details) >= len(clips) - 1


@pytest.mark.parametrize("voice_scale", [0.85, 1.3], ids=["very-low", "child"])
def test_extreme_voices_are_accepted(voice_scale, clips):
    for samples in clips:
        assert get_error_detail(decode_upload, encode_audio(soxr.resample(samples, voice_scale, 1))) == ""


def test_every_upload_route_rejects_a_wrong_declaration(new_group, neural, calls, shared, clips, problem):
    group = new_group(neural).enroll_directories([calls / "enrol/ls1272"])
    wrong_rate = (shared / "hard-cases/wrong-sample-rate.wav").read_bytes()
    options = {"encoding": "s16le", "sample_rate": 8000}
    for data in (encode_headerless(clips[0], "mulaw"), wrong_rate):
        paths = "/identify", "/speakers/ls1272/verify", "/speakers/new/recordings", "/diarize"
        responses = [group.post(path, data, **options) for path in paths]
        responses.append(neural.post("/v1/compare", files=[("audio", data)] * 2, params=options))
        assert {problem(response) for response in responses} == {(422, "misdeclared_audio")}
    assert group.get()["speakers"] == 1


@pytest.mark.parametrize("name", ["hv06/2020-05-30-04", "hv56/2020-06-01-11", "hv56/2020-06-01-13"])
def test_an_unusual_first_word_does_not_end_a_stream(shared, name):
    samples = decode_audio((shared / f"speech/bank/other-day/{name}.wav").read_bytes()).to_telephone_rate()
    assert get_error_detail(decode_stream, encode_headerless(samples, "mulaw"), encoding="mulaw") == ""
