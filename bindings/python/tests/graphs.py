"""Small models, written in ONNX's text format."""

import onnx


def model(graph: str, opsets: str = '"" : 21') -> bytes:
    text = f"<ir_version: 10, opset_import: [{opsets}]> {graph}"
    return onnx.parser.parse_model(text).SerializeToString()


DOUBLE = model("g (float[n] x) => (float[n] y) { y = Add(x, x) }")

LOOKUP = model("""
    g (int64[n] i) => (float[n] y) <float[3] table = {5, 6, 7}> { y = Gather(table, i) }""")

# It takes `count` iterations.
COUNTING = model("""
    g (int64 count, float[1] x) => (float[1] y) {
        y = Loop(count, "", x) <body = b (int64 i, bool on, float[1] a) => (bool go, float[1] c) {
            go = Identity(on)
            c = Cos(a)
        }>
    }""")

# Its structure depends on the value of `axes`, so each value is compiled when it is met.
STEERED = model("""
    g (float[n, 3] x, int64[1] axes) => (float[?] y) { y = ReduceSum <keepdims = 0> (x, axes) }""")
