import hashlib
import json
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save

from earmark.engines.builtin import BUNDLED_WEIGHTS_PATH, load_builtin_embedder
from earmark_core.arrays import l2_normalize
from earmark_core.features.utterance import VAD_FRAME_SAMPLES, Utterance
from earmark_core.network.layers import N_DIMENSIONS, N_FRAME_FEATURES
from tests.harness.corpus import load_utterances


def make_noise_utterance(n_vad_frames, rng):
    return Utterance(
        0.05 * rng.standard_normal(n_vad_frames * VAD_FRAME_SAMPLES, dtype=np.float32),
        np.ones(n_vad_frames, bool),
        20.0,
    )


def serialize_modified_weights(**arrays):
    return save(
        {name: array for name, array in (load_file(BUNDLED_WEIGHTS_PATH) | arrays).items() if array is not None}
    )


def serialize_bfloat16_weights():
    header = json.dumps({"a": {"dtype": "BF16", "shape": [1], "data_offsets": [0, 2]}}).encode()
    return struct.pack("<Q", len(header)) + header + bytes(2)


def test_bundled_weights_are_at_most_5_mb():
    assert BUNDLED_WEIGHTS_PATH.stat().st_size <= 5_000_000


@pytest.mark.parametrize("n_vad_frames", [1, 20, 301, 3000])
def test_any_length_gives_one_normalized_embedding(n_vad_frames, rng):
    embedder, utterance = load_builtin_embedder(), make_noise_utterance(n_vad_frames, rng)
    embedding = embedder(utterance)
    assert (embedding.shape, embedding.dtype) == ((1, N_DIMENSIONS), np.float32)
    assert np.linalg.norm(embedding) == pytest.approx(1, abs=1e-5)
    assert embedder.compute_frame_features(utterance).shape == (-(-n_vad_frames // 2), N_FRAME_FEATURES)


def test_embedders_are_equal_when_their_weights_are(tmp_path):
    (tmp_path / "same").write_bytes(BUNDLED_WEIGHTS_PATH.read_bytes())
    (tmp_path / "other").write_bytes(
        serialize_modified_weights(**{"projection.bias": np.ones(N_DIMENSIONS, np.float32)})
    )
    assert load_builtin_embedder().digest == hashlib.sha256(BUNDLED_WEIGHTS_PATH.read_bytes()).hexdigest()
    assert len({load_builtin_embedder(path) for path in (None, tmp_path / "same", tmp_path / "other")}) == 2


def test_threads_can_share_an_embedder(rng):
    embedder, utterances = load_builtin_embedder(), [make_noise_utterance(100, rng) for _ in range(16)]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(
            list(pool.map(embedder, utterances)), [embedder(utterance) for utterance in utterances]
        )


@pytest.mark.parametrize(
    ("make_content", "cause"),
    [
        (lambda: b"", "header"),
        (lambda: BUNDLED_WEIGHTS_PATH.read_bytes()[:-100], "deserializing"),
        (serialize_bfloat16_weights, "BF16"),
        (lambda: serialize_modified_weights(**{"projection.bias": None}), "projection.bias is absent"),
        (lambda: serialize_modified_weights(extra=np.ones(2)), "extra .* should be absent"),
        (lambda: serialize_modified_weights(**{"projection.bias": np.ones(3)}), r"projection.bias is \(3,\)"),
        (lambda: serialize_modified_weights(**{"projection.bias": np.full(N_DIMENSIONS, np.nan)}), "not finite"),
    ],
)
def test_invalid_weights_are_rejected_with_cause(make_content, cause, tmp_path):
    (tmp_path / "weights").write_bytes(make_content())
    with pytest.raises(ValueError, match=cause):
        load_builtin_embedder(tmp_path / "weights")


def test_missing_file_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="No such file"):
        load_builtin_embedder(tmp_path / "absent")


def test_bundled_weights_identify_real_speakers(shared):
    embedder = load_builtin_embedder()
    embeddings = np.array(
        [[embedder(clip)[0] for clip in utterances] for utterances in load_utterances("calls/enrol").values()]
    )
    predicted_indices = (embeddings[:, 0] @ l2_normalize(embeddings[:, 1:].mean(axis=1)).T).argmax(axis=1)
    assert np.mean(predicted_indices == np.arange(len(embeddings))) > 0.8
