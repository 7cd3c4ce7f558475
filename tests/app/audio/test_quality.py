import av
import numpy as np
import pytest

from earmark.audio.decode import decode_audio
from earmark_client import Client
from tests.harness.audio_files import encode_audio, encode_wav, read_pcm


def test_clean_calls_are_decoded_bit_identically(calls):
    for path in sorted(calls.glob("[lm]*/*/*.wav"))[::10]:
        with av.open(path) as container:
            expected = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)]) / 32768
        np.testing.assert_array_equal(decode_audio(path.read_bytes()).samples, expected)


@pytest.mark.parametrize(
    ("name", "speakers", "problems"),
    [
        ("big-endian-pcm_16.wav", ["ls1272"], []),
        ("big-endian-float.wav", ["ls1272"], []),
        ("music-then-ls1272.wav", ["ls1272"], []),
        ("music-then-ls1462.wav", ["ls1462"], []),
        ("packet-loss.wav", ["ls1462"], ["packet_loss"]),
        ("clipped.wav", ["ls1462", None], ["clipped"]),
    ],
)
def test_hard_cases_give_their_speaker_and_problems(name, speakers, problems, ten_speaker_group, shared):
    result = ten_speaker_group.identify_speaker(shared / "hard-cases" / name)
    assert result["speaker"] in speakers
    assert result["quality"]["problems"] == problems
    assert result["quality"]["speech_seconds"] == result["speech_seconds"]


@pytest.mark.parametrize("name", ["music", "breath", "chainsaw", "clock"])
def test_hard_cases_without_speech_are_refused(name, ten_speaker_group, shared, problem):
    for path in ("/identify", "/speakers/new/recordings"):
        response = ten_speaker_group.post(path, shared / f"hard-cases/{name}-only.wav")
        assert problem(response) == (422, "insufficient_speech")


def test_different_speakers_after_the_same_music_are_unknown(neural, shared):
    files = [("audio", path.read_bytes()) for path in shared.glob("hard-cases/music-then-*.wav")]
    assert neural.post("/v1/compare", files=files).json()["decision"] == "unknown"


@pytest.mark.parametrize(("name", "expected"), [("clipped.wav", "clipped"), ("packet-loss.wav", "packet_loss")])
def test_diarization_reports_quality(name, expected, ten_speaker_group, shared):
    assert ten_speaker_group.post("/diarize", shared / "hard-cases" / name).json()["quality"]["problems"] == [expected]


def test_short_noisy_audio_reports_both_problems(ten_speaker_group, calls, rng):
    samples = decode_audio((calls / "enrol/ls1272/01.wav").read_bytes()).samples[:14000]
    quality = ten_speaker_group.identify_speaker(encode_wav(rng.normal(samples, samples.std() / 1.5)))["quality"]
    assert quality["problems"] == ["little_speech", "noisy"]


def test_comparison_reports_the_problems_of_both_recordings(neural, shared):
    files = [("audio", (shared / "hard-cases" / name).read_bytes()) for name in ("clipped.wav", "packet-loss.wav")]
    assert neural.post("/v1/compare", files=files).json()["quality"]["problems"] == ["clipped", "packet_loss"]


@pytest.mark.parametrize("encoding", ["alaw", "s16le"])
def test_live_results_report_clipping_and_loss(encoding, ten_speaker_group, neural, calls):
    samples = np.frombuffer(read_pcm(sorted((calls / "landline/ls1462").iterdir())[:2]), "<i2") / 32768
    samples = np.clip(0.5 * samples / samples.std(), -1, 1) * (np.arange(len(samples)) // 160 % 10 > 0)
    data = encode_audio(samples, container_format=encoding, codec=f"pcm_{encoding}")
    client = Client(str(neural.base_url), neural.headers["Authorization"].removeprefix("Bearer "))
    *_, result = client.stream(ten_speaker_group.name, [data], encoding=encoding, sample_rate=8000)
    assert result["quality"]["problems"] == ["clipped", "packet_loss"]
    assert result["quality"]["lost_fraction"] == pytest.approx(0.1, abs=0.03)
    assert ten_speaker_group.get(f"/calls/{result['call_id']}")["quality"] == result["quality"]
