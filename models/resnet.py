"""Build a bottleneck ResNet's ONNX graph from weights named as in torchvision and timm."""

import itertools

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


class Network:
    def __init__(self, weights: dict[str, np.ndarray]) -> None:
        self.weights = weights
        self.nodes: list[onnx.NodeProto] = []

    def node(self, op: str, name: str, inputs: list[str], **attributes: int | list[int]) -> str:
        node = helper.make_node(op, inputs, [name], name)
        node.attribute.extend(helper.make_attribute(*pair) for pair in attributes.items())
        self.nodes.append(node)
        return name

    def conv_norm(self, x: str, conv: str, norm: str, stride: int = 1) -> str:
        pad = self.weights[f"{conv}.weight"].shape[-1] // 2
        x = self.node("Conv", conv, [x, f"{conv}.weight"], pads=[pad] * 4, strides=[stride] * 2)
        terms = [f"{norm}.{term}" for term in ("weight", "bias", "running_mean", "running_var")]
        return self.node("BatchNormalization", norm, [x, *terms])

    def relu(self, x: str) -> str:
        return self.node("Relu", f"{x}.relu", [x])

    def bottleneck(self, x: str, block: str, stride: int) -> str:
        y = self.relu(self.conv_norm(x, f"{block}.conv1", f"{block}.bn1"))
        y = self.relu(self.conv_norm(y, f"{block}.conv2", f"{block}.bn2", stride))
        y = self.conv_norm(y, f"{block}.conv3", f"{block}.bn3")
        if f"{block}.downsample.0.weight" in self.weights:
            x = self.conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        return self.relu(self.node("Add", f"{block}.add", [y, x]))

    def stage(self, x: str, number: int) -> str:
        for position in itertools.count():
            block = f"layer{number}.{position}"
            if f"{block}.conv1.weight" not in self.weights:
                break
            x = self.bottleneck(x, block, stride=2 if number > 1 and position == 0 else 1)
        return x


def from_weights(weights: dict[str, np.ndarray]) -> onnx.ModelProto:
    net = Network(weights)
    x = net.relu(net.conv_norm("image", "conv1", "bn1", stride=2))
    x = net.node("MaxPool", "maxpool", [x], kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2])
    for number in 1, 2, 3, 4:
        x = net.stage(x, number)
    x = net.node("Flatten", "features", [net.node("GlobalAveragePool", "avgpool", [x])])
    net.node("Gemm", "logits", [x, "fc.weight", "fc.bias"], transB=1)

    used = {name for node in net.nodes for name in node.input}
    classes = len(weights["fc.bias"])
    graph = helper.make_graph(
        net.nodes,
        "resnet",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 3, 224, 224])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", classes])],
        [numpy_helper.from_array(array, name) for name, array in weights.items() if name in used],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
