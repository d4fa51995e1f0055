"""Graphs on which a target was once wrong."""

import numpy as np
from case import normal, whole
from control import parsed

REGRESSIONS = {
    # The CPU gave the memory of the reduction's running result to the conversion.
    "narrow_reduction_beside_a_conversion": parsed(
        """g (uint8[40, 8, 1, 1] x, float[2, 6] w) => (uint8[] y, float[] z)
            <int64[8] pads = {2, 0, 1, 0, 0, 0, 1, 1}, int64[1] last = {3}> {
            padded = Pad (x, pads)
            y = ReduceMax (padded, last)
            real = Cast <to = 1> (padded)
            z = MatMul (real, w)
        }""",
        {"x": whole(np.uint8, 1, 9, 40, 8, 1, 1), "w": normal(2, 6)},
    ),
}
