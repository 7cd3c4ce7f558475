"""A pretrained speaker model on ONNX Runtime."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import ModelProto
from scipy import ndimage

from earmark.audio.decode import decode_audio
from earmark.audio.voices import VOICES_DIRECTORY
from earmark.engines.builtin import load_builtin_embedder
from earmark.engines.files import replace_atomically
from earmark.engines.graph import GraphRewriter, extract_subgraph, open_session
from earmark.engines.input_spec import ModelInputSpec
from earmark.engines.quantize import quantize_model
from earmark.engines.simplify import simplify_model
from earmark_core.arrays import Floats, Frames, l2_normalize
from earmark_core.features.augmentation import augment_utterance
from earmark_core.features.utterance import RATE_HZ, VAD_FRAME_SAMPLES, Utterance

log = logging.getLogger(__name__)

EMBEDDING_VERSION = b"1"  # part of every digest; increment it whenever a model's embeddings change
MARGIN_VAD_FRAMES = 5  # silence kept on each side of speech
MIN_SAMPLES = RATE_HZ // 2  # models subsample in time before pooling, and one frame has no standard deviation
MAX_SAMPLES = 15 * RATE_HZ  # per inference pass, to bound memory use
# Maximum mean squared error of an optimized model, relative to the variance of the example voices' embeddings.
MAX_REWRITE_ERROR = 1e-4
MAX_QUANTIZATION_ERROR = 0.1


class NeuralEmbedder:
    """Embedding extractor that runs on the calling thread. It is thread-safe."""

    def __init__(self, model: ModelProto, digest: str) -> None:
        self.digest = digest
        self.input_spec = ModelInputSpec.from_model(model)
        # The cascade's thresholds are measured on the bundled weights, so an operator's own are not used.
        self.first_pass_encoder = load_builtin_embedder().network
        self._session = open_session(model)

    def __call__(self, utterance: Utterance) -> Frames:
        """Return the L2-normalized embedding, with shape (1, n_dimensions)."""
        samples = _remove_silence(utterance)
        chunks = np.array_split(samples, -(-len(samples) // MAX_SAMPLES))
        outputs = [
            self._session.run([self.input_spec.output_name], self.input_spec.build_feed(chunk)) for chunk in chunks
        ]
        return l2_normalize(l2_normalize(np.reshape(outputs, (len(chunks), -1))).mean(axis=0, keepdims=True))


def _remove_silence(utterance: Utterance) -> Floats:
    keep_mask = ndimage.maximum_filter1d(utterance.is_speech, 2 * MARGIN_VAD_FRAMES + 1)
    samples = utterance.samples.reshape(-1, VAD_FRAME_SAMPLES)[keep_mask].ravel()
    return np.resize(samples, max(len(samples), MIN_SAMPLES))


def load_neural_embedder(path: Path, cache_dir: Path) -> NeuralEmbedder:
    """Load the model at `path` in optimized form, which is built once and cached in `cache_dir`.

    The digest does not depend on whether that form is quantized, because quantization is applied only if its
    embeddings agree with the original model's. Raises ValueError if the file is not a usable speaker model.
    """
    try:
        data = path.read_bytes()
        digest = hashlib.sha256(EMBEDDING_VERSION + data).hexdigest()
        cache_path = cache_dir / f"{digest}-{onnxruntime.__version__}.onnx"
        with suppress(Exception):  # the cache file is missing or corrupt
            return NeuralEmbedder(onnx.load(cache_path), digest)
        log.info("Optimizing %s; the result will be cached", path.name)
        model = _optimize_model(_extract_embedding_subgraph(onnx.load_from_string(data)))
    except Exception as error:  # protobuf and ONNX Runtime errors have no narrower common base class
        raise ValueError(f"{path} is not a usable speaker model: {error}") from error
    try:
        with replace_atomically(cache_path) as temporary_path:
            temporary_path.write_bytes(model.SerializeToString())
    except OSError as error:
        log.warning("Cannot cache the optimized model at %s, so every start will rebuild it: %s", cache_path, error)
    return NeuralEmbedder(model, digest)


def _extract_embedding_subgraph(model: ModelProto) -> ModelProto:
    """Return the subgraph up to the embedding, before any final ReLU, which would zero half of its components."""
    output = ModelInputSpec.from_model(model).output_name
    output_node = GraphRewriter(model).producers[output]
    return extract_subgraph(model, [output_node.input[0] if output_node.op_type == "Relu" else output])


def _optimize_model(model: ModelProto) -> ModelProto:
    """Simplify and quantize, keeping each step only if it agrees with the original on held-out clips."""
    original = NeuralEmbedder(model, "")
    validation_utterances = _load_example_utterances("enrol/*/1.opus")
    embeddings = [original(utterance) for utterance in validation_utterances]
    if len({embedding.shape for embedding in embeddings}) > 1:
        raise ValueError("it does not output one vector per utterance")
    expected = np.concatenate(embeddings)
    if not expected.var(axis=0).sum() > 1e-12:
        raise ValueError("its embeddings are not finite, or are the same for all voices")

    def try_optimization(step_name: str, build_candidate: Callable[[], ModelProto], max_error: float) -> ModelProto:
        try:
            candidate = build_candidate()
            actual = np.concatenate(list(map(NeuralEmbedder(candidate, ""), validation_utterances)))
            error = np.mean((actual - expected) ** 2) / expected.var(axis=0).mean()
            if not error <= max_error:
                raise ValueError(f"it changes the embeddings by {error:.2g} of their variance")
        except Exception as exception:  # an unsupported graph runs unoptimized instead of failing start-up
            log.warning("The model runs without %s: %s", step_name, exception)
            return model
        return candidate

    calibration_utterances = _load_example_utterances("calls/*/*.opus")
    feeds = [original.input_spec.build_feed(_remove_silence(utterance)) for utterance in calibration_utterances]
    model = try_optimization("simplification", lambda: simplify_model(model), MAX_REWRITE_ERROR)
    return try_optimization("quantization", lambda: quantize_model(model, feeds), MAX_QUANTIZATION_ERROR)


def _load_example_utterances(pattern: str) -> list[Utterance]:
    """Return the bundled clips that match `pattern`, and one deterministic augmentation of each."""
    rng = np.random.default_rng(0)
    clips = [decode_audio(path.read_bytes()).get_utterance() for path in sorted(VOICES_DIRECTORY.glob(pattern))]
    return clips + [augmented_clip for clip in clips for augmented_clip in augment_utterance(clip, 1, rng)]
