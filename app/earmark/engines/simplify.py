"""A rewrite of the context gates in CAM++ models, independent of the exporter.

A gate adds each channel's mean over the utterance to its mean over the current segment, repeats that sum for every
frame of the segment, and passes it through a small network. Exports use about thirty nodes per gate and run the
network on every frame. Here one matrix product computes both means, and the network runs once per segment.
"""

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from earmark.engines.graph import GraphRewriter, get_attribute

BROADCAST_OPS = {"Slice", "Reshape", "Expand", "Unsqueeze"}
TRANSPOSE_PERMUTATION = [0, 2, 1]  # between (batch, channel, time) and (batch, time, channel)


def simplify_model(model: ModelProto) -> ModelProto:
    """Return `model` with its context gates rewritten.

    The pattern match is approximate and assumes that all gates have the same frame count, so the caller must compare
    the result's output with the original's.
    """
    graph = GraphRewriter(model)
    segments = None
    for node in graph.nodes:
        if gate_match := _match_context_gate(graph, node):
            source, segment_length = gate_match
            frames = graph.add_node("Transpose", source, perm=TRANSPOSE_PERMUTATION)
            segments = segments or _write_segment_pooling(graph, frames, segment_length)
            segment_indices, pooling = segments
            gate, output = _write_gate_network(graph, graph.add_node("MatMul", pooling, frames), node.output[0])
            frame_gates = graph.add_node("Gather", gate, segment_indices, axis=1)
            graph.add_node("Transpose", frame_gates, perm=TRANSPOSE_PERMUTATION, output=output)
        graph.keep_node(node)
    return graph.build_model()


def _match_context_gate(graph: GraphRewriter, node: NodeProto) -> tuple[str, int] | None:
    """Return (tensor name, segment length) if `node` adds a tensor's mean to its repeated segment means."""
    if node.op_type != "Add":
        return None
    mean, pool = (graph.producers.get(name) for name in node.input)
    while pool and pool.op_type in BROADCAST_OPS:
        pool = graph.producers.get(pool.input[0])
    if mean and pool and (mean.op_type, pool.op_type) == ("ReduceMean", "AveragePool"):
        return mean.input[0], get_attribute(pool, "kernel_shape")[0]
    return None


def _write_segment_pooling(graph: GraphRewriter, frames: str, segment_length: int) -> tuple[str, str]:
    """Write each frame's segment index, and the (n_segments, n_frames) matrix that sums the two means."""
    add_node, zero, one = graph.add_node, np.int64(0), np.int64(1)
    n_frames = add_node("Gather", add_node("Shape", frames), one)
    n_segments = add_node("Div", add_node("Add", n_frames, np.int64(segment_length - 1)), np.int64(segment_length))
    segment_indices = add_node("Div", add_node("Range", zero, n_frames, one), np.int64(segment_length))
    segments = add_node("Reshape", add_node("Range", zero, n_segments, one), np.array([-1, 1], np.int64))
    membership = add_node("Cast", add_node("Equal", segments, segment_indices), to=TensorProto.FLOAT)
    # Each row of `membership` sums to the frame count of its segment.
    ones = add_node("Expand", np.float32(1), add_node("Shape", add_node("Transpose", membership)))
    counts = add_node("Gather", add_node("MatMul", membership, ones), np.array([0], np.int64), axis=1)
    frame_weight = add_node("Reciprocal", add_node("Cast", n_frames, to=TensorProto.FLOAT))
    return segment_indices, add_node("Add", add_node("Div", membership, counts), frame_weight)


def _write_gate_network(graph: GraphRewriter, value: str, name: str) -> tuple[str, str]:
    """Apply to `value` the per-frame nodes that follow the tensor `name`. Return the new and old output names."""
    while node := graph.get_sole_consumer(name):
        if node.op_type in ("Relu", "Sigmoid"):
            value = graph.add_node(node.op_type, value)
        elif node.op_type == "Conv" and (weights := graph.get_weights(node)) and weights[0].shape[2:] == (1,):
            value = graph.add_node("MatMul", value, weights[0][:, :, 0].T)
            for bias in weights[1:]:
                value = graph.add_node("Add", value, bias)
        else:
            break
        name = node.output[0]
    return value, name
