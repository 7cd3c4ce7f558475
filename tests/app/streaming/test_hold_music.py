"""Hold music before a caller, through the service with the test model."""

import pytest
from scipy.io import wavfile

PCM_FORMAT = {"encoding": "s16le", "sample_rate": 8000}
SPEAKERS = ("ls1272", "ls1462")


@pytest.fixture(scope="module")
def music_pcms(hold_music_paths):
    """The first 12 s of three tracks. The tests of the core cover all five."""
    return [wavfile.read(path)[1][: 12 * 8000].tobytes() for path in hold_music_paths[::2]]


def test_different_callers_after_the_same_music_do_not_match(neural, music_pcms, read_landline_pcm):
    for music in music_pcms:
        files = [("audio", music + read_landline_pcm(speaker, slice(1))) for speaker in SPEAKERS]
        assert neural.post("/v1/compare", files=files, params=PCM_FORMAT).json()["decision"] == "unknown"


def test_genuine_caller_matches_after_music(new_stream_client, neural, calls, music_pcms, read_landline_pcm):
    stream_client = new_stream_client(neural, false_match_rate=0.05)
    group = stream_client.group.enroll_directories([calls / "enrol" / SPEAKERS[0]])
    for index, music in enumerate(music_pcms):
        assert group.post("/speakers/music/recordings", music, **PCM_FORMAT).json()["code"] == "insufficient_speech"
        # Each request has another clip, because a repeated one is rejected as a replay.
        uploaded, streamed = (read_landline_pcm(SPEAKERS[0], slice(start, start + 1)) for start in (index, index + 5))
        assert group.verify_speaker(SPEAKERS[0], music + uploaded, **PCM_FORMAT)["decision"] == "match"
        assert stream_client.stream_audio(music + streamed, speaker=SPEAKERS[0])[-1]["decision"] == "match"
