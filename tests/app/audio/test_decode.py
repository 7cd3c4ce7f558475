import csv
import struct
from typing import get_args
from urllib.parse import parse_qsl

import av
import numpy as np
import pytest
from scipy import signal

from earmark.audio.decode import decode_audio
from earmark.audio.formats import DECODERS, DEMUXERS, RAW_FORMATS, AudioOptions, Encoding
from earmark.audio.storage import compute_content_hash
from earmark.audio.waveform import require_speech
from earmark.base.errors import ApiError
from tests.harness.audio_files import FORMATS, encode_audio, encode_synthetic_speech, mutate_bytes, synthesize_speech

pytestmark = pytest.mark.filterwarnings("error")


def build_wav(payload, format_tag=1, n_channels=1, rate_hz=8000, bits=16, size=None):
    block_align = n_channels * bits // 8
    header = struct.pack("<4sIHHIIHH", b"fmt ", 16, format_tag, n_channels, rate_hz, 0, block_align, bits)
    return b"RIFF\0\0\0\0WAVE" + header + b"data" + struct.pack("<I", len(payload) if size is None else size) + payload


def synthesize_pcm():
    return (synthesize_speech() * 32768).astype("<i2").tobytes()


def compute_correlation(waveform, reference):
    samples = waveform.to_telephone_rate()
    return np.abs(signal.correlate(samples, reference)).max() / np.linalg.norm(samples) / np.linalg.norm(reference)


def catch_decode_error(data, max_seconds=600, **options):
    with pytest.raises(ApiError) as caught:
        decode_audio(data, AudioOptions(**options), max_seconds=max_seconds)
    return caught.value


def test_shared_cases_give_expected_outcomes(shared):
    directory = shared / "audio-forms"
    references = {
        name: decode_audio((directory / "two-party.wav").read_bytes(), AudioOptions(channel=channel)).samples
        for channel, name in enumerate(["ls1272", "ls1462"])
    }
    for case in csv.DictReader((directory / "cases.csv").read_text().splitlines()):
        try:
            waveform = decode_audio(
                (directory / case["file"]).read_bytes(), AudioOptions(**dict(parse_qsl(case["query"])))
            )
            require_speech(waveform)
            outcome = [
                name for name, reference in references.items() if compute_correlation(waveform, reference) > 0.25
            ]
        except ApiError as error:
            outcome = [error.code]
        assert outcome == [case["expect"]], case


def test_allowlists_name_available_formats_and_codecs():
    assert set(DEMUXERS.split(",")) <= av.formats_available
    assert set(DECODERS.split(",")) <= av.codecs_available
    assert set(RAW_FORMATS) == set(get_args(Encoding))


@pytest.mark.parametrize(("audio_format", "codec", "rate_hz"), FORMATS)
def test_formats_decode_to_the_same_signal(audio_format, codec, rate_hz):
    waveform = decode_audio(encode_synthetic_speech(audio_format, codec, rate_hz))
    assert waveform.rate_hz == (8000 if rate_hz == 8000 else 16000)
    assert waveform.samples.dtype == np.float32
    assert waveform.seconds == pytest.approx(1.5, abs=0.25)
    assert waveform.samples.std() == pytest.approx(synthesize_speech().std(), rel=0.2)
    assert compute_correlation(waveform, synthesize_speech()) > 0.85
    assert require_speech(waveform) is waveform.get_utterance()


@pytest.mark.parametrize(("audio_format", "codec", "video_codec"), [("mp4", "aac", "mpeg4"), ("mp3", "mp3", "png")])
def test_video_and_cover_art_are_ignored(audio_format, codec, video_codec):
    data = encode_audio(synthesize_speech(), container_format=audio_format, codec=codec, video_codec=video_codec)
    assert compute_correlation(decode_audio(data), synthesize_speech()) > 0.9


def test_large_id3_tag_is_ignored(rng):
    id3_tag = b"ID3\3\0\0\1\0\0\0" + rng.bytes(2**21)
    waveform = decode_audio(id3_tag + encode_synthetic_speech("mp3", "mp3", 44100))
    assert compute_correlation(waveform, synthesize_speech()) > 0.9


def test_invalid_utf8_metadata_is_ignored():
    data = encode_audio(synthesize_speech(), title="XXXX").replace(b"XXXX", b"\xe9\xff\xc0\xfe")
    assert decode_audio(data).seconds == 1.5


@pytest.mark.parametrize("encoding", [name for name in RAW_FORMATS if name not in ("gsm", "g729", "vox")])
def test_declared_headerless_audio(encoding):
    rate_hz = 16000 if encoding in ("g722", "s16le") else 8000
    data = encode_audio(
        synthesize_speech(rate_hz),
        container_format=encoding,
        codec=RAW_FORMATS[encoding].decoder,
        rate_hz=rate_hz,
        bit_rate=32000,
    )
    waveform = decode_audio(data + b"\0", AudioOptions(encoding=encoding, sample_rate=rate_hz))
    assert compute_correlation(waveform, synthesize_speech()) > 0.97


@pytest.mark.parametrize(("encoding", "bytes_per_second"), [("gsm", 1650), ("g729", 1000), ("vox", 4000)])
def test_headerless_codecs_without_an_encoder_run_at_their_bit_rate(encoding, bytes_per_second):
    assert decode_audio(b"\xd8" * 2 * bytes_per_second, AudioOptions(encoding=encoding)).seconds == 2


def test_headerless_audio_requires_encoding_and_sample_rate():
    assert "`encoding`" in catch_decode_error(synthesize_pcm()).detail
    assert "`sample_rate`" in catch_decode_error(synthesize_pcm(), encoding="s16le").detail


@pytest.mark.parametrize(
    "audio_format", [("wav", "pcm_s16le", 11025), ("mp3", "mp3", 44100), ("webm", "libopus", 48000)]
)
def test_a_header_overrides_a_declared_encoding(audio_format):
    data = encode_synthetic_speech(*audio_format)
    waveform = decode_audio(data, AudioOptions(encoding="mulaw"))
    assert compute_content_hash(waveform) == compute_content_hash(decode_audio(data))


@pytest.mark.parametrize("size", [0, 4000, 2**31 - 1, 2**32 - 1])
def test_incorrect_data_size_loses_no_samples(size):
    assert decode_audio(build_wav(synthesize_pcm(), size=size)).seconds == 1.5


@pytest.mark.parametrize("trailer", [b"LIST\4\0\0\0INFO", b"id3 \2\0\0\0\0\0", b"TAG" + b"x" * 125])
def test_trailing_chunks_and_tags_are_not_decoded(trailer):
    assert decode_audio(build_wav(synthesize_pcm()) + trailer).seconds == 1.5


@pytest.mark.parametrize(
    "audio_format", [("wav", "pcm_s24le", 8000), ("flac", "flac", 8000), ("webm", "libopus", 48000)]
)
def test_truncated_file_is_partially_decoded(audio_format):
    data = encode_synthetic_speech(*audio_format)
    assert 0.5 < decode_audio(data[: len(data) * 7 // 8 + 1]).seconds < 1.45


def test_corrupt_packets_become_silence():
    data = bytearray(encode_synthetic_speech("mp4", "aac", 16000))
    expected = decode_audio(bytes(data))
    start = data.index(b"mdat") + 1500
    data[start : start + 600] = b"\xff" * 600
    waveform = decode_audio(bytes(data))
    assert waveform.seconds == pytest.approx(expected.seconds, abs=0.001)
    assert 1.2 < np.count_nonzero(waveform.samples) / waveform.rate_hz < 1.5


def test_rate_and_layout_may_change_mid_stream():
    parts = [
        encode_audio([synthesize_speech(hz)] * n, container_format="adts", codec="aac", rate_hz=hz)
        for hz, n in ((16000, 1), (44100, 2))
    ]
    waveform = decode_audio(b"".join(parts))
    assert waveform.seconds == pytest.approx(3, abs=0.25)
    assert compute_correlation(waveform, synthesize_speech()) == pytest.approx(0.5**0.5, abs=0.05)


def test_non_finite_and_out_of_range_floats_become_silence():
    samples = synthesize_speech().astype("<f8")
    samples[[10, 2000, 3000, 5000]] = np.nan, np.inf, -np.inf, 1e300
    assert (
        compute_correlation(decode_audio(build_wav(samples.tobytes(), format_tag=3, bits=64)), synthesize_speech())
        > 0.99
    )


@pytest.mark.parametrize("gain", [1, 0.5])
def test_clipping_is_measured_in_the_source(gain):
    clipped_samples = np.clip(10 * synthesize_speech(48000), -1, 1)
    waveform = decode_audio(encode_audio(gain * clipped_samples, rate_hz=48000))
    assert waveform.clipping == pytest.approx(np.mean(np.abs(clipped_samples) == 1), rel=0.1)
    assert decode_audio(encode_audio(synthesize_speech())).clipping == 0
    assert decode_audio(encode_audio(0 * synthesize_speech())).clipping == 0


def test_lossless_containers_give_one_content_hash():
    samples = np.round(np.tile(synthesize_speech(44100), 3) * 32768) / 32768
    formats = [("wav", "pcm_s16le"), ("wav", "pcm_f32le"), ("aiff", "pcm_s24be"), ("flac", "flac"), ("mp4", "alac")]
    files = [encode_audio(samples, container_format=name, codec=codec, rate_hz=44100) for name, codec in formats]
    assert len({compute_content_hash(decode_audio(data)) for data in files}) == 1


def test_channel_indices_continue_across_tracks():
    data = encode_audio([0 * synthesize_speech()] * 2, synthesize_speech(), container_format="matroska", codec="flac")
    assert compute_correlation(decode_audio(data, AudioOptions(channel=2)), synthesize_speech()) > 0.99
    assert catch_decode_error(data, channel=3).code == "invalid_channel"


def test_two_speakers_on_two_tracks_are_ambiguous():
    data = encode_audio(
        np.r_[synthesize_speech(), 0 * synthesize_speech()],
        np.r_[0 * synthesize_speech(), synthesize_speech()],
        container_format="matroska",
        codec="flac",
    )
    assert catch_decode_error(data).code == "ambiguous_channel"


@pytest.mark.parametrize(("n_channels", "audio_format", "codec"), [(6, "wav", "pcm_s16le"), (8, "mp4", "aac")])
def test_surround_audio_gives_center_channel(n_channels, audio_format, codec):
    data = encode_audio(
        np.outer([0.1, 0.1, 1, 0, 0, 0, 0, 0][:n_channels], synthesize_speech()),
        container_format=audio_format,
        codec=codec,
    )
    assert decode_audio(data).samples.std() == pytest.approx(synthesize_speech().std(), rel=0.1)


@pytest.mark.parametrize("header", [{"rate_hz": 1}, {"rate_hz": 2**31 - 1}, {"n_channels": 0}, {"n_channels": 500}])
def test_out_of_range_headers_are_rejected(header):
    assert catch_decode_error(build_wav(synthesize_pcm(), **header)).code == "unreadable_audio"


def test_oversized_mp4_index_is_rejected_before_opening():
    data = bytearray(encode_synthetic_speech("mp4", "aac", 16000))
    struct.pack_into(">II", data, data.index(b"stsz") + 8, 1, 2**24)
    assert "index" in catch_decode_error(bytes(data)).detail


def test_unfinalized_aiff_loses_no_samples():
    data = bytearray(encode_synthetic_speech("aiff", "pcm_s16be", 22050))
    for offset in (4, data.index(b"COMM") + 10, data.index(b"SSND") + 4):
        data[offset : offset + 4] = bytes(4)
    assert decode_audio(bytes(data)).seconds == 1.5


def test_decoding_stops_at_the_limit():
    silence = encode_audio(np.zeros(8000 * 60), container_format="flac", codec="flac")
    assert decode_audio(silence, max_seconds=60).seconds == 60
    assert (catch_decode_error(silence, 59).status, catch_decode_error(silence, 59).code) == (413, "audio_too_long")
    assert catch_decode_error(bytes(80000), 9, encoding="alaw").code == "audio_too_long"
    assert "fewer channels" in catch_decode_error(build_wav(bytes(16 * 192000), n_channels=8, rate_hz=192000), 2).detail


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile voice.wav\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nvoice.wav\n#EXT-X-ENDLIST",
    ],
)
def test_playlist_does_not_open_referenced_files(playlist, tmp_path, monkeypatch):
    (tmp_path / "voice.wav").write_bytes(build_wav(synthesize_pcm()))
    monkeypatch.chdir(tmp_path)
    assert catch_decode_error(playlist.encode()).code == "unreadable_audio"


@pytest.mark.parametrize("audio_format", FORMATS)
def test_mutated_files_give_waveform_or_api_error(audio_format, rng):
    for _ in range(12):
        try:
            waveform = decode_audio(mutate_bytes(encode_synthetic_speech(*audio_format), rng), max_seconds=20)
        except ApiError as error:
            assert error.status in (413, 422)  # noqa: PT017
        else:
            assert np.isfinite(waveform.samples).all()
            assert np.isfinite(waveform.get_utterance().samples).all()
