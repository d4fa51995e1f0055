"""Write example.onnx: a small image classifier with seeded weights and a symbolic batch size."""

from pathlib import Path

import numpy as np
import onnx

GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
example (float[batch, 3, 64, 64] image) => (float[batch, 10] probabilities) {
    [conv1] c1 = Conv <pads = [1, 1, 1, 1]> (image, conv1_weight, conv1_bias)
    [relu1] r1 = Relu (c1)
    [pool1] p1 = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (r1)
    [conv2] c2 = Conv <pads = [1, 1, 1, 1]> (p1, conv2_weight, conv2_bias)
    [relu2] r2 = Relu (c2)
    [pool2] p2 = GlobalAveragePool (r2)
    [flatten] features = Flatten (p2)
    [dense] logits = Gemm (features, dense_weight, dense_bias)
    [softmax] probabilities = Softmax (logits)
}
"""

WEIGHTS = {
    "conv1_weight": (16, 3, 3, 3),
    "conv1_bias": (16,),
    "conv2_weight": (32, 16, 3, 3),
    "conv2_bias": (32,),
    "dense_weight": (32, 10),
    "dense_bias": (10,),
}


def main() -> None:
    model = onnx.parser.parse_model(GRAPH)
    random = np.random.default_rng(0)
    for name, shape in WEIGHTS.items():
        weight = random.standard_normal(shape, np.float32) / 6
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, Path(__file__).with_suffix(".onnx"))


if __name__ == "__main__":
    main()
