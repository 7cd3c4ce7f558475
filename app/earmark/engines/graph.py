"""Reading, editing and running ONNX graphs."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, helper, numpy_helper

type Feed = dict[str, NDArray[Any]]  # input tensors by name


def open_session(model: ModelProto) -> onnxruntime.InferenceSession:
    """Create an inference session that runs only on the calling thread."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_mem_pattern = False  # it would cache an allocation plan for every input length
    options.log_severity_level = 4  # fatal only, because errors are also raised as exceptions
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def get_attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    values = (helper.get_attribute_value(attribute) for attribute in node.attribute if attribute.name == name)
    return next(values, default)


class GraphRewriter:
    """Indexes a source model's nodes in topological order, and collects the nodes of the rewritten model."""

    def __init__(self, model: ModelProto) -> None:
        self.model = model
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        self.nodes: list[NodeProto] = []
        for node in model.graph.node:
            if node.op_type == "Constant" and (value := get_attribute(node, "value")) is not None:
                self.constants[node.output[0]] = numpy_helper.to_array(value)
            elif node.op_type == "Identity" and node.input[0] in self.constants:
                self.constants[node.output[0]] = self.constants[node.input[0]]
            else:
                self.nodes.append(node)
        self.producers = {name: node for node in self.nodes for name in node.output}
        self._consumers = defaultdict(list)
        for node in self.nodes:
            for name in node.input:
                self._consumers[name].append(node)
        self._output_nodes: dict[str, NodeProto] = {}
        self._name_prefix = f"earmark{len(model.graph.node)}"  # avoids name collisions between successive rewrites

    def get_sole_consumer(self, name: str) -> NodeProto | None:
        return self._consumers[name][0] if len(self._consumers[name]) == 1 else None

    def get_weights(self, node: NodeProto) -> list[NDArray[Any]]:
        """Return the node's inputs after the first, or an empty list unless all of them are constant."""
        names = [name for name in node.input[1:] if name]
        return [self.constants[name] for name in names] if all(name in self.constants for name in names) else []

    def keep_node(self, node: NodeProto) -> None:
        self._output_nodes.setdefault(node.output[0], node)

    def add_node(self, operator: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        """Append a node and return the name of its output. Each of `inputs` is a tensor name or a constant array.

        The first node that produces an output takes precedence, so `keep_node` ignores a node that has been replaced.
        """
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        output = output or f"{self._name_prefix}/{operator}{len(self._output_nodes)}"
        self.keep_node(helper.make_node(operator, names, [output], **attributes))
        return output

    def _add_constant(self, value: Any) -> str:
        name = f"{self._name_prefix}/constant{len(self.constants)}"
        self.constants[name] = np.asarray(value)
        return name

    def build_model(self, outputs: Sequence[str] = ()) -> ModelProto:
        """Build the rewritten model, pruned to the nodes that `outputs` (by default the source model's) depend on."""
        outputs = outputs or [output.name for output in self.model.graph.output]
        required_names = set(outputs)
        nodes = []
        for node in reversed(self._output_nodes.values()):
            if required_names.intersection(node.output):
                required_names.update(_list_input_names(node))
                nodes.append(node)
        graph = helper.make_graph(
            nodes[::-1],
            self.model.graph.name,
            [value for value in self.model.graph.input if value.name not in self.constants],
            [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
            [numpy_helper.from_array(value, name) for name, value in self.constants.items() if name in required_names],
        )
        versions = {"com.microsoft": 1} | {opset.domain: opset.version for opset in self.model.opset_import}
        model = helper.make_model(
            graph,
            ir_version=max(self.model.ir_version, 4),  # before IR version 4, initializers had to be inputs
            opset_imports=[helper.make_opsetid(*version) for version in versions.items()],
            functions=self.model.functions,
        )
        model.metadata_props.extend(self.model.metadata_props)
        return model


def _list_input_names(node: NodeProto) -> list[str]:
    """Return the node's input names, including those that its subgraphs (branches and loop bodies) read."""
    names = list(node.input)
    for attribute in node.attribute:
        for subgraph_node in attribute.g.node:
            names += _list_input_names(subgraph_node)
    return names


def extract_subgraph(model: ModelProto, outputs: Sequence[str]) -> ModelProto:
    """Return the part of `model` that computes the float tensors named in `outputs`."""
    graph = GraphRewriter(model)
    for node in graph.nodes:
        graph.keep_node(node)
    return graph.build_model(outputs)
