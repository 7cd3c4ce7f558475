"""The embedder, with its rewrites and input conventions, on small graphs and the pretrained test model."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import onnx
import onnx.parser
import pytest
import soxr

from earmark.audio.decode import decode_audio
from earmark.audio.voices import VOICES_DIRECTORY
from earmark.engines.graph import open_session
from earmark.engines.input_spec import ModelInputSpec
from earmark.engines.neural import NeuralEmbedder, load_neural_embedder
from earmark.engines.quantize import quantize_model
from earmark.engines.simplify import simplify_model
from earmark_core.arrays import l2_normalize
from earmark_core.features.kaldi import KaldiFilterBank
from earmark_core.features.utterance import VAD_FRAME_SAMPLES

DEFAULT_SIGNATURE = "(float[B,T,80] x) => (float[B,D] y)"
NEMO_SIGNATURE = "(float[B,64,T] x, int64[B] length) => (float[B,D] logits, float[B,D] y)"
TRANSPOSE = "t = Transpose<perm=[0,2,1]>(x)\n"
POOL = "\ny = ReduceMean<axes=[2], keepdims=0>(z)"
TDNN = TRANSPOSE + "c = Conv(t, w, b)\nz = Relu(c)" + POOL
TDNN_WEIGHTS = {"w": (16, 80, 3), "b": (16,)}


def build_model(body, signature=DEFAULT_SIGNATURE, metadata=None, **weights):
    """Parse a model from ONNX's text syntax. A weight is an array, or the shape of a random one."""
    model = onnx.parser.parse_model(f'<ir_version: 7, opset_import: ["": 13]> g {signature} {{ {body} }}')
    rng = np.random.default_rng(0)
    for name, value in weights.items():
        if isinstance(value, tuple):
            value = (rng.normal(size=value) / np.sqrt(np.prod(value[1:]))).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    onnx.helper.set_model_props(model, metadata or {})
    return model


def run_model(model, frames):
    return open_session(model).run(None, {"x": frames})[0]


def list_operators(model):
    return [node.op_type for node in model.graph.node]


@cache
def load_example_utterance(name="enrol/synthetic-alto/2"):
    return decode_audio((VOICES_DIRECTORY / f"{name}.opus").read_bytes()).get_utterance()


@pytest.fixture
def load_embedder(tmp_path):
    def save_and_load(model):
        onnx.save(model, tmp_path / "model.onnx")
        return load_neural_embedder(tmp_path / "model.onnx", tmp_path / "cache")

    return save_and_load


def list_cached_operators(directory):
    (path,) = (directory / "cache").iterdir()
    return list_operators(onnx.load(path))


def build_gated_model(pool_input="h", repeats=10, extra=""):
    """Build one CAM++ layer with segments of 10 frames."""
    body = f"""{TRANSPOSE} h = Conv(t, w)
        mean = ReduceMean<axes=[-1]>(h) {extra}
        pooled = AveragePool<kernel_shape=[10], strides=[10], ceil_mode=1>({pool_input})
        column = Unsqueeze(pooled, last) wide = Expand(column, repeats) flat = Reshape(wide, rows)
        size = Shape(h) end = Gather(size, last) cut = Slice(flat, first, end, last)
        context = Add(mean, cut) c1 = Conv(context, w1, b1) r = Relu(c1) c2 = Conv(r, w2) gate = Sigmoid(c2)
        z = Mul(h, gate) {POOL}"""
    numbers = {"last": [-1], "first": [0], "repeats": [repeats], "rows": [0, 0, -1], "zero_pads": [0] * 6}
    arrays = {name: np.array(value) for name, value in numbers.items()}
    return build_model(body, w=(8, 80, 1), w1=(4, 8, 1), b1=(4,), w2=(8, 4, 1), **arrays)


@pytest.mark.parametrize(
    "model",
    [build_gated_model(), build_gated_model("padded", extra="padded = Pad(h, zero_pads)")],
    ids=["plain", "padded"],
)
@pytest.mark.parametrize("n_frames", [3, 10, 47])
def test_simplified_gates_give_the_same_output(model, n_frames, rng):
    frames = rng.normal(size=(1, n_frames, 80)).astype(np.float32)
    simplified = simplify_model(model)
    assert "AveragePool" not in list_operators(simplified)
    np.testing.assert_allclose(run_model(simplified, frames), run_model(model, frames), atol=1e-5)


def test_false_gate_match_is_not_rewritten(load_embedder, tmp_path):
    load_embedder(build_gated_model(repeats=20))
    assert "AveragePool" in list_cached_operators(tmp_path)


VARIANCES = np.linspace(0.5, 2, 24, dtype=np.float32)
QUANTIZABLE_MODELS = {
    "dense": build_model(
        TRANSPOSE + """c = Conv(t, w) h = Relu(c) new = Conv<pads=[2,2], dilations=[2]>(h, w1)
        both = Concat<axis=1>(h, new)
        n = BatchNormalization(both, gain, shift, shift, variance) r = Relu(n) z = Conv(r, w2)""",
        "(float[B,T,80] x) => (float[B,D,U] z)",
        w=(16, 80, 3), w1=(8, 16, 3), gain=(24,), shift=(24,), variance=VARIANCES, w2=(8, 24, 1),
    ),
    "residual": build_model(
        """image = Unsqueeze(x, one) c = Conv(image, w, b) h = Relu(c) d = Conv<pads=[1,1,1,1], group=2>(h, w1)
        s = Add(d, h) r = Relu(s) z = Concat<axis=1>(r, h, d)""",
        "(float[B,T,80] x) => (float[B,D,U,F] z)",
        one=np.array([1]), w=(8, 1, 3, 3), b=(8,), w1=(8, 4, 3, 3),
    ),
    "unequal channel scales": build_model(
        TRANSPOSE + "c = Conv(t, w) h = Relu(c) z = Conv(h, w1)",
        "(float[B,T,80] x) => (float[B,D,U] z)",
        w=np.float32(np.random.default_rng(1).normal(size=(8, 80, 1)) * np.geomspace(1, 20, 8)[:, None, None]),
        w1=np.float32(np.random.default_rng(2).normal(size=(4, 8, 1)) / np.geomspace(1, 20, 8)[:, None]),
    ),
}  # fmt: skip


@pytest.mark.parametrize("model", QUANTIZABLE_MODELS.values(), ids=QUANTIZABLE_MODELS)
def test_quantized_networks_match_the_original_per_frame(model, rng):
    *calibration_frames, held_out_frames = rng.normal(size=(5, 1, 60, 80)).astype(np.float32)
    quantized = quantize_model(model, [{"x": frames} for frames in calibration_frames])
    assert not {"Conv", "BatchNormalization", "Relu", "Add"} & set(list_operators(quantized))
    assert (
        np.std(run_model(quantized, held_out_frames) - run_model(model, held_out_frames))
        < 0.05 * run_model(model, held_out_frames).std()
    )


def test_adjacent_weights_cannot_overflow_int16(rng):
    quantized = quantize_model(
        build_model(TDNN, **TDNN_WEIGHTS), [{"x": rng.normal(size=(1, 30, 80)).astype(np.float32)}]
    )
    (kernel,) = [
        onnx.numpy_helper.to_array(tensor) for tensor in quantized.graph.initializer if tensor.dims == [16, 80, 3]
    ]
    assert 120 * 255 < 255 * np.abs(kernel[:, 1:].astype(int) + kernel[:, :-1]).max() < 2**15


def test_model_with_large_quantization_error_is_not_quantized(load_embedder, tmp_path):
    # The signal is small relative to a constant offset, which is subtracted after the convolution.
    body = TRANSPOSE + "c = Conv(t, w, large) d = Sub(c, offset) z = Abs(d)" + POOL
    model = build_model(body, w=(16, 80, 1), large=np.full(16, 3000, np.float32), offset=np.array(3000, np.float32))
    np.testing.assert_allclose(
        load_embedder(model)(load_example_utterance()), NeuralEmbedder(model, "")(load_example_utterance()), atol=1e-4
    )
    assert "QLinearConv" not in list_cached_operators(tmp_path)


def test_optimized_model_is_cached_and_rebuilt_deterministically(load_embedder, tmp_path):
    model = build_model(TDNN, **TDNN_WEIGHTS)
    first = load_embedder(model)
    (path,) = (tmp_path / "cache").iterdir()
    content, inode = path.read_bytes(), path.stat().st_ino
    assert "QLinearConv" in list_cached_operators(tmp_path)
    np.testing.assert_array_equal(load_embedder(model)(load_example_utterance()), first(load_example_utterance()))
    assert path.stat().st_ino == inode
    path.write_bytes(content[:100])
    assert load_embedder(model).digest == first.digest
    assert path.read_bytes() == content
    assert load_embedder(build_model(TDNN, w=(8, 80, 3), b=(8,))).digest != first.digest


def test_model_loads_with_unwritable_cache(load_embedder, tmp_path):
    (tmp_path / "cache").touch()
    assert load_embedder(build_model(TDNN, **TDNN_WEIGHTS))(load_example_utterance()).shape == (1, 16)


def test_the_embedding_is_taken_before_a_final_relu(load_embedder):
    body = TRANSPOSE + "a = Abs(t) z = Conv(a, w) e = ReduceMean<axes=[2], keepdims=0>(z) y = Relu(e)"
    assert load_embedder(build_model(body, w=(16, 80, 1)))(load_example_utterance()).min() < 0


@pytest.mark.parametrize(
    ("metadata", "filter_bank", "scale", "is_centered"),
    [
        ({}, KaldiFilterBank(window="hamming"), 1, True),
        ({"framework": "wespeaker", "normalize_samples": "0"}, KaldiFilterBank(window="hamming"), 32768, True),
        ({"framework": "3d-speaker", "feature_normalize_type": "global-mean"}, KaldiFilterBank(), 1, True),
        ({"framework": "3d-speaker", "normalize_samples": "0"}, KaldiFilterBank(), 32768, False),
        ({"framework": "3d-speaker", "sample_rate": "8000"}, KaldiFilterBank(rate_hz=8000), 1, False),
    ],
)
def test_input_follows_the_metadata(metadata, filter_bank, scale, is_centered, rng):
    samples = rng.normal(size=4000).astype(np.float32)
    (frames,) = ModelInputSpec.from_model(build_model(TDNN, metadata=metadata, **TDNN_WEIGHTS)).build_feed(samples)["x"]
    expected = filter_bank(scale * soxr.resample(samples, 8000, filter_bank.rate_hz))
    in_band_mask = filter_bank.center_frequencies_hz <= 4000
    np.testing.assert_allclose(
        frames[:, in_band_mask], (expected - is_centered * expected.mean(axis=0))[:, in_band_mask], atol=0.01
    )
    assert not np.ptp(frames[:, ~in_band_mask], axis=0).any()


def test_nemo_exports_get_transposed_standardized_frames_and_frame_count(load_embedder):
    metadata = {"framework": "nemo", "feat_dim": "64", "window_size_ms": "20", "window_type": "hann"}
    body = """c = Conv(x, w) r = Relu(c) total = ReduceSum<keepdims=0>(r, time) count = Cast<to=1>(length)
        y = Div(total, count) logits = MatMul(y, classes)"""
    weights = {"w": (16, 64, 3), "time": np.array([2]), "classes": (16, 5)}
    embedder = load_embedder(
        build_model(body, NEMO_SIGNATURE, metadata | {"feature_normalize_type": "per_feature"}, **weights)
    )
    feed = embedder.input_spec.build_feed(load_example_utterance().samples)
    assert embedder.input_spec.filter_bank == KaldiFilterBank(n_filters=64, window_ms=20, window="hann", slaney=True)
    assert feed["x"].shape == (1, 64, *feed["length"])
    np.testing.assert_allclose(feed["x"][0, :45].std(axis=1), 1, atol=1e-3)
    assert embedder(load_example_utterance()).shape == (1, 16)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (build_model("y = Abs(x)", "(float[B,N] x) => (float[B,N] y)"), "filter-bank frames"),
        (build_model(TDNN, metadata={"feature_normalize_type": "sliding"}, **TDNN_WEIGHTS), "sliding"),
        (build_model(TRANSPOSE + "z = UnknownOperator(t)" + POOL), "UnknownOperator"),
        (build_model(TRANSPOSE + "z = Sub(t, t)" + POOL), "same for all voices"),
        (build_model(TRANSPOSE + "z = Log(t)" + POOL), "not finite"),
        (build_model("y = Abs(x)", "(float[B,T,80] x) => (float[B,T,80] y)"), "one vector"),
    ],
)
def test_unusable_model_is_rejected_with_cause(load_embedder, model, cause):
    with pytest.raises(ValueError, match=cause):
        load_embedder(model)


@pytest.mark.parametrize("content", [None, b"", b"<html>Sign in</html>"])
def test_non_onnx_file_is_rejected(tmp_path, content):
    if content is not None:
        (tmp_path / "invalid.onnx").write_bytes(content)
    with pytest.raises(ValueError, match=r"invalid\.onnx is not a usable speaker model"):
        load_neural_embedder(tmp_path / "invalid.onnx", tmp_path)


def test_long_silence_is_skipped():
    embedder = NeuralEmbedder(build_model(TDNN, **TDNN_WEIGHTS), "")

    def pad_utterance(n_vad_frames):
        utterance = load_example_utterance()
        return replace(
            utterance,
            samples=np.pad(utterance.samples, n_vad_frames * VAD_FRAME_SAMPLES),
            is_speech=np.pad(utterance.is_speech, n_vad_frames),
        )

    np.testing.assert_array_equal(embedder(pad_utterance(20)), embedder(pad_utterance(500)))


@pytest.fixture(scope="module")
def pretrained(shared, tmp_path_factory):
    directory = tmp_path_factory.mktemp("pretrained")
    return load_neural_embedder(shared / "models/campplus.onnx", directory / "cache"), directory


def test_pretrained_model_is_simplified_and_quantized(pretrained):
    operators = list_cached_operators(pretrained[1])
    assert "AveragePool" not in operators
    assert operators.count("QLinearConv") > 100


def test_pretrained_model_separates_the_example_voices(pretrained):
    embedder, names = pretrained[0], sorted(directory.name for directory in (VOICES_DIRECTORY / "enrol").iterdir())
    enrolled = np.concatenate([embedder(load_example_utterance(f"enrol/{name}/2")) for name in names])
    with ThreadPoolExecutor(4) as pool:
        probes = np.concatenate(
            list(pool.map(embedder, [load_example_utterance(f"calls/{name}/1") for name in [*names, "unknown"]]))
        )
    scores = probes @ enrolled.T
    assert scores.diagonal().min() > scores[~np.eye(4, 3, dtype=bool)].max() + 0.1


def test_pretrained_model_embeds_short_and_long_utterances(pretrained):
    embedder, utterance = pretrained[0], load_example_utterance()
    long_utterance = replace(
        utterance, samples=np.tile(utterance.samples, 9), is_speech=np.tile(utterance.is_speech, 9)
    )
    short_embedding = embedder(utterance.truncate_speech(0.2))
    assert (short_embedding.shape, short_embedding.dtype) == ((1, 192), np.float32)
    np.testing.assert_allclose(short_embedding, l2_normalize(short_embedding), atol=1e-6, equal_nan=False)
    assert (embedder(long_utterance) @ embedder(utterance).T).item() > 0.9
