"""Static 8-bit quantization of a network's convolutions, and of the nodes between them.

ONNX Runtime's quantizer uses one activation scale per tensor, which loses the low-magnitude channels. Here each
channel has its own scale, folded into the weights of the adjacent convolutions, and tensors stay in uint8 from one
convolution to the next, through batch normalization, addition and concatenation.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, helper

from earmark.engines.graph import Feed, GraphRewriter, extract_subgraph, get_attribute, open_session
from earmark_core.arrays import Floats

HEADROOM = 1.25  # range margin for voices unlike the calibration voices
MIN_CHANNEL_RANGE_FRACTION = 0.2  # lower bound on a channel's range, as a fraction of its tensor's range
ONE = np.float32(1)


@dataclass(frozen=True, eq=False)
class QuantizationParams:
    """In channel c, the uint8 value q represents (q − zero_point) · scales[c]."""

    scales: Floats  # (n_channels, 1, …), to broadcast over the tensor
    zero_point: np.uint8

    @classmethod
    def from_peaks(cls, peaks: Floats, *, signed: bool) -> QuantizationParams:
        ranges = HEADROOM * np.maximum(peaks, MIN_CHANNEL_RANGE_FRACTION * peaks.max() + 1e-9)
        return cls((ranges / (127 if signed else 255)).astype(np.float32), np.uint8(128 if signed else 0))

    def to_per_tensor(self) -> QuantizationParams:
        return QuantizationParams(np.full_like(self.scales, self.scales.max()), self.zero_point)

    def is_equal_to(self, other: QuantizationParams) -> bool:
        return bool(self.zero_point == other.zero_point) and np.array_equal(self.scales, other.scales)


def quantize_model(model: ModelProto, feeds: Sequence[Feed]) -> ModelProto:
    """Return a quantized model with the same inputs and outputs. `feeds` calibrate the activation ranges."""
    graph = GraphRewriter(model)
    candidates = _select_nodes(graph, lambda _: True)
    if not candidates:
        return model
    operands = (name for output in candidates for name in _get_operands(graph.producers[output]))
    tensor_params, means = _calibrate_tensors(model, sorted({*candidates.values(), *operands}), feeds)
    replacement_outputs = _select_nodes(graph, lambda node: all(name in tensor_params for name in _get_operands(node)))
    writer = _QuantizedNodeWriter(graph, replacement_outputs, tensor_params, means)
    for node in graph.nodes:
        if node.output[0] in replacement_outputs:
            writer.replace_node(node)
        graph.keep_node(node)
    return graph.build_model()


def _select_nodes(graph: GraphRewriter, is_eligible: Callable[[NodeProto], bool]) -> dict[str, str]:
    """Map the output of each node to quantize to the output of its replacement, which fuses a following ReLU."""
    replacement_outputs: dict[str, str] = {}
    for node in filter(is_eligible, graph.nodes):
        name = node.output[0]
        is_quantized = [operand in replacement_outputs.values() for operand in _get_operands(node)]
        if node.op_type == "Concat" and get_attribute(node, "axis") == 1 and is_quantized[0]:
            replacement_outputs[name] = name
        elif (
            (node.op_type == "Conv" and graph.get_weights(node))
            or (node.op_type == "BatchNormalization" and graph.get_weights(node) and is_quantized[0])
            or (node.op_type == "Add" and all(is_quantized))
        ):
            consumer = graph.get_sole_consumer(name)
            replacement_outputs[name] = consumer.output[0] if consumer and consumer.op_type == "Relu" else name
    return replacement_outputs


def _get_operands(node: NodeProto) -> Sequence[str]:
    return node.input if node.op_type in ("Add", "Concat") else node.input[:1]


def _calibrate_tensors(
    model: ModelProto, names: Sequence[str], feeds: Sequence[Feed]
) -> tuple[dict[str, QuantizationParams], dict[str, Floats]]:
    """Return the quantization parameters and the channel means of each tensor in `names`.

    Tensors pooled over time are omitted, because `feeds` give too few values to estimate their range.
    """
    session = open_session(extract_subgraph(model, names))
    peaks: dict[str, Floats] = {}
    means: dict[str, Floats] = {}
    signed_tensors = set()
    for feed in feeds:
        for name, (value,) in zip(names, session.run(names, feed), strict=True):
            if value.size > len(value):
                axes = tuple(range(1, value.ndim))
                peaks[name] = np.maximum(peaks.get(name, 0), np.abs(value).max(axis=axes, keepdims=True))
                means[name] = means.get(name, 0) + value.mean(axis=axes, keepdims=True) / len(feeds)
                if value.min() < 0:
                    signed_tensors.add(name)
    params = {name: QuantizationParams.from_peaks(peak, signed=name in signed_tensors) for name, peak in peaks.items()}
    return params, means


def _compute_weight_scales(kernel: Floats) -> Floats:
    """Return the smallest scale of each filter that cannot overflow.

    x86 processors without VNNI add the products of adjacent input channels in 16 bits, so the sum of two adjacent
    weights must fit in int8, as must each weight.
    """
    rows = np.moveaxis(kernel, 1, -1).reshape(len(kernel), -1)
    return np.abs(np.hstack([rows, rows[:, 1:] + rows[:, :-1]])).max(axis=1) / 127


class _QuantizedNodeWriter:
    """Writes quantized nodes. Each float tensor stays available under its name, and is pruned if nothing reads it."""

    def __init__(
        self,
        graph: GraphRewriter,
        replacement_outputs: dict[str, str],
        tensor_params: dict[str, QuantizationParams],
        means: dict[str, Floats],
    ) -> None:
        self.graph = graph
        self.replacement_outputs = replacement_outputs
        self.tensor_params = tensor_params
        self.means = means
        self.quantized_names: dict[str, str] = {}  # float tensor -> its uint8 form under `tensor_params`
        self._align_params_with_consumers()

    def _align_params_with_consumers(self) -> None:
        """Avoid requantization: only convolutions accept per-channel scales at no cost."""
        tensor_params = self.tensor_params
        quantized_outputs = set(self.replacement_outputs.values())
        # A fused ReLU is implemented by saturation at 0, so the `zero_point` of these tensors must stay 0.
        relu_outputs = quantized_outputs - set(self.replacement_outputs)
        for node in reversed(self.graph.nodes):
            output_name = self.replacement_outputs.get(node.output[0])
            if output_name is None and node.output[0] not in relu_outputs:
                tensor_params |= {
                    name: tensor_params[name].to_per_tensor() for name in node.input if name in quantized_outputs
                }
            elif output_name and node.op_type == "Add":
                tensor_params |= {name: tensor_params[name].to_per_tensor() for name in (*node.input, output_name)}
            elif output_name and node.op_type == "Concat":
                tensor_params |= {
                    name: input_params
                    for name, input_params in self._split_concat_params(node)
                    if not (input_params.zero_point and name in relu_outputs)
                }

    def _split_concat_params(self, concat: NodeProto) -> list[tuple[str, QuantizationParams]]:
        output_params = self.tensor_params[concat.output[0]]
        channel_counts = [len(self.tensor_params[name].scales) for name in concat.input[:-1]]
        input_scales = np.split(output_params.scales, np.cumsum(channel_counts))
        return [
            (name, QuantizationParams(scales, output_params.zero_point))
            for name, scales in zip(concat.input, input_scales, strict=True)
        ]

    def replace_node(self, node: NodeProto) -> None:
        add_node = self.graph.add_node
        output_name = self.replacement_outputs[node.output[0]]
        params = self.tensor_params[output_name]
        if node.op_type == "Concat":
            inputs = [self._quantize_tensor(*name_and_params) for name_and_params in self._split_concat_params(node)]
            quantized_name = add_node("Concat", *inputs, axis=1)
        elif node.op_type == "Add":
            first, second = map(self._quantize_addend, node.input)
            quantized_name = add_node(
                "QLinearAdd", *first, *second, params.scales.max(), params.zero_point, domain="com.microsoft"
            )
        else:
            quantized_name = self._write_convolution(node, params)
        self.quantized_names[output_name] = quantized_name
        if params.is_equal_to(params.to_per_tensor()):
            add_node("DequantizeLinear", quantized_name, params.scales.max(), params.zero_point, output=output_name)
        else:
            unscaled_name = add_node("DequantizeLinear", quantized_name, ONE, params.zero_point)
            add_node("Mul", unscaled_name, params.scales, output=output_name)

    def _quantize_tensor(self, name: str, params: QuantizationParams) -> str:
        if name in self.quantized_names and params.is_equal_to(self.tensor_params[name]):
            return self.quantized_names[name]
        scaled_name = self.graph.add_node("Mul", name, 1 / params.scales)
        return self.graph.add_node("QuantizeLinear", scaled_name, ONE, params.zero_point)

    def _quantize_addend(self, name: str) -> tuple[str, np.floating[Any], np.uint8]:
        params = self.tensor_params[name].to_per_tensor()
        return self._quantize_tensor(name, params), params.scales.max(), params.zero_point

    def _write_convolution(self, node: NodeProto, params: QuantizationParams) -> str:
        name = node.input[0]
        weights = self.graph.get_weights(node)
        input_params = self.tensor_params[name]
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        if node.op_type == "BatchNormalization":  # equivalent to a depthwise convolution of kernel size 1
            scale, shift, mean, variance = weights
            gain = scale / np.sqrt(variance + attributes.get("epsilon", 1e-5))
            weights = [gain.reshape(len(gain), *[1] * input_params.scales.ndim), shift - mean * gain]
            attributes = {"group": len(gain)}
        kernel = weights[0]
        bias = weights[1] if weights[1:] else 0.0
        n_groups = attributes.get("group", 1)

        def broadcast_to_weights(by_input_channel: Floats) -> Floats:
            grouped = by_input_channel.reshape(n_groups, -1, *by_input_channel.shape[1:])
            rows = np.broadcast_to(grouped.repeat(len(kernel) // n_groups, axis=0), kernel.shape)
            return rows.reshape(len(kernel), -1)

        rows = kernel.reshape(len(kernel), -1) * broadcast_to_weights(input_params.scales)
        min_scales = np.abs(bias) / 2**30 + 1e-20  # so that the quantized bias fits in int32
        scales = np.maximum(_compute_weight_scales(rows.reshape(kernel.shape)), min_scales)
        quantized_weights = np.rint(rows / scales[:, None])
        # Bias correction: inputs after a ReLU have a large mean, so rounding the weights shifts the output.
        rounding_errors = rows - quantized_weights * scales[:, None]
        bias_correction = np.sum(rounding_errors * broadcast_to_weights(self.means[name] / input_params.scales), axis=1)
        quantized_kernel = quantized_weights.astype(np.int8).reshape(kernel.shape)
        return self.graph.add_node(
            "QLinearConv",
            *(self._quantize_tensor(name, input_params), ONE, input_params.zero_point),
            *(quantized_kernel, np.float32(scales / params.scales.ravel()), np.int8(0)),
            *(ONE, params.zero_point),
            np.rint((bias + bias_correction) / scales).astype(np.int32),
            **attributes,
        )
