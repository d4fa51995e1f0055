"""Products whose operands are dequantised, as quantisation tools write them."""

import ml_dtypes
import numpy as np
from case import Case, normal, whole
from control import parsed
from onnx import numpy_helper


def layer(nodes: str, shape: tuple[int, ...], **weights: np.ndarray) -> Case:
    """The nodes make `y` from `x`, or from `xd`, which is `x` after a round trip through uint8."""
    case = parsed(
        f"""g (float[n, {", ".join(map(str, shape))}] x) => (float[] y)
        <float step = {{0.03}}, uint8 middle = {{117}}> {{
            xq = QuantizeLinear (x, step, middle)
            xd = DequantizeLinear (xq, step, middle)
            {nodes}
        }}""",
        *({"x": normal(batch, *shape)} for batch in (3, 1)),
    )
    initializers = (numpy_helper.from_array(value, name) for name, value in weights.items())
    case.model.graph.initializer.extend(initializers)
    return case


QDQ_CASES = {
    "qdq_gemm": layer(
        "wd = DequantizeLinear <axis = 0> (w, scale) y = Gemm <transB = 1> (xd, wd, bias)",
        (40,),
        w=whole(np.int8, -127, 128, 9, 40),
        scale=abs(normal(9)) / 500,
        bias=normal(9),
    ),
    "qdq_convolution": layer(
        """wd = DequantizeLinear <axis = 0> (w, scale, zero)
        y = Conv <pads = [1, 0, 2, 1], group = 2> (xd, wd)""",
        (8, 6, 5),
        w=whole(np.uint8, 0, 256, 6, 4, 3, 3),
        scale=abs(normal(6)) / 500,
        zero=whole(np.uint8, 100, 150, 6),
    ),
    "qdq_int4_weights": layer(
        "wd = DequantizeLinear <axis = 0, block_size = 32> (w, scale) y = MatMul (x, wd)",
        (2, 96),
        w=whole(ml_dtypes.int4, -8, 8, 96, 7),
        scale=normal(3, 7) / 30,
    ),
}
