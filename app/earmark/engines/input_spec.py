"""A speaker model's input format, read from the ONNX metadata of sherpa-onnx's exports."""

from dataclasses import dataclass

import numpy as np
import soxr
from onnx import ModelProto

from earmark.engines.graph import Feed
from earmark_core.arrays import Floats
from earmark_core.features.kaldi import KaldiFilterBank
from earmark_core.features.utterance import RATE_HZ

NORMALIZATIONS = ("", "global-mean", "per_feature")


@dataclass(frozen=True)
class ModelInputSpec:
    filter_bank: KaldiFilterBank
    full_scale: int  # the full-scale sample value that the model was trained with
    normalization: str
    input_names: tuple[str, ...]  # (frames,) or, for NeMo, (transposed frames, frame count)
    output_name: str

    @classmethod
    def from_model(cls, model: ModelProto) -> ModelInputSpec:
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        framework = metadata.get("framework", "wespeaker")  # WeSpeaker's own exports have no metadata
        constants = {tensor.name for tensor in model.graph.initializer}
        inputs = [value for value in model.graph.input if value.name not in constants]
        shapes = [[size.dim_value for size in value.type.tensor_type.shape.dim] for value in inputs]
        is_nemo = framework == "nemo"
        if [len(shape) for shape in shapes] != ([3, 1] if is_nemo else [3]):
            raise ValueError(f"its input shapes {shapes} are not those of a batch of filter-bank frames")
        filter_bank = KaldiFilterBank(
            rate_hz=int(metadata.get("sample_rate", 16000)),
            n_filters=int(metadata.get("feat_dim", shapes[0][1 if is_nemo else 2] or 80)),
            window_ms=int(metadata.get("window_size_ms", 25)),
            hop_ms=int(metadata.get("window_stride_ms", 10)),
            window=metadata.get("window_type", "hamming" if framework == "wespeaker" else "povey"),
            slaney=is_nemo,
        )
        # WeSpeaker trains with mean subtraction, although the metadata of sherpa-onnx's exports omits it.
        normalization = metadata.get("feature_normalize_type") or ("global-mean" if framework == "wespeaker" else "")
        if normalization not in NORMALIZATIONS:
            raise ValueError(f"its feature_normalize_type {normalization!r} is not supported")
        return cls(
            filter_bank,
            32768 if metadata.get("normalize_samples") == "0" else 1,
            normalization,
            tuple(value.name for value in inputs),
            model.graph.output[-1 if is_nemo else 0].name,  # NeMo's first output is the logits
        )

    def build_feed(self, samples: Floats) -> Feed:
        """Compute the model's input tensors from `samples` at `RATE_HZ`."""
        # Scaling after the logarithm keeps its floor near the dither that 16-bit models are trained with.
        frames = self.filter_bank(soxr.resample(samples, RATE_HZ, self.filter_bank.rate_hz))
        frames += 2 * np.log(self.full_scale)
        # Filters above the telephone band contain only spectral leakage, which normalization would amplify.
        out_of_band_mask = self.filter_bank.center_frequencies_hz > RATE_HZ / 2
        frames[:, out_of_band_mask] = frames[:, out_of_band_mask].mean(axis=0)
        if self.normalization:
            frames -= frames.mean(axis=0)
        if self.normalization == "per_feature":
            frames /= np.maximum(frames.std(axis=0), 0.01)
        if len(self.input_names) == 1:
            return {self.input_names[0]: frames[None]}
        return {self.input_names[0]: frames.T[None], self.input_names[1]: np.array([len(frames)], np.int64)}
