"""Models whose structure or sizes depend on their inputs, in ONNX's text syntax."""

import numpy as np
import onnx
from case import Case, Inputs, normal

HEADER = '<ir_version: 10, opset_import: ["": 21, "local": 1]>'


def parsed(text: str, *data_sets: Inputs) -> Case:
    return Case(onnx.parser.parse_model(HEADER + text), list(data_sets))


def vectors(*lengths: int) -> list[Inputs]:
    return [{"x": normal(length)} for length in lengths]


def counted(*counts: int) -> list[Inputs]:
    return [{"x": normal(count + 2), "n": np.array(count)} for count in counts]


def messages(count: int) -> Inputs:
    x = np.arange(12, dtype=np.float32).reshape(4, 3)
    edges = np.arange(count)[:, None] ** 2 % 7 - 3
    news = np.sin(np.arange(count * 3, dtype=np.float32)).reshape(-1, 3) * 9
    return {"x": x, "edges": edges, "news": news}


CASES = {
    "branches_of_different_rank": parsed(
        """g (float[a, b] x) => (float[] y) <int64[1] one = {1}> {
            width = Shape <start = 1> (x)
            single = Equal (width, one)
            y = If (single) <
                then_branch = t () => (float[] r) { r = Squeeze (x, one) },
                else_branch = e () => (float[] r) { r = Neg (x) }>
        }""",
        *({"x": normal(*shape)} for shape in [(3, 1), (3, 2), (1, 1), (0, 4)]),
    ),
    "branches_of_different_size": parsed(
        """g (float[a] x) => (float[] y) <float zero = {0}> {
            total = ReduceSum <keepdims = 0> (x)
            positive = Greater (total, zero)
            r = If (positive) <
                then_branch = t () => (float[] p) { p = Concat <axis = 0> (x, x) },
                else_branch = e () => (float[] q) { k = Less (x, zero) q = Compress (x, k) }>
            y = Softmax (r)
        }""",
        *vectors(3, 4, 5, 6, 7, 8),
    ),
    "scatters_by_a_list_by_lines_and_by_elements": parsed(
        """g (float[4, 3] x, int64[n, 1] edges, float[n, 3] news)
        => (float[] p, float[] q, float[] r) <int64[2] origin = {0, 0}, int64[2] corner = {99, 2}> {
            shape = Shape (news)
            list = Expand (edges, shape)
            p = ScatterElements <reduction = "add"> (x, list, news)
            lines = Transpose (x)
            places = Transpose (list)
            items = Transpose (news)
            q = ScatterElements <axis = 1> (lines, places, items)
            some = Slice (list, origin, corner)
            few = Slice (news, origin, corner)
            r = ScatterElements <reduction = "max"> (x, some, few)
        }""",
        *map(messages, (1, 9)),
    ),
    "loop_grows_its_state": parsed(
        """g (float[a] x, int64 n) => (float[] y, float[] sums) <bool yes = {1}> {
            y, sums = Loop (n, yes, x) <body = b (int64 i, bool c, float[] s)
                => (bool d, float[] t, float total) {
                d = Identity (c)
                t = Concat <axis = 0> (s, x)
                total = ReduceSum <keepdims = 0> (t)
            }>
        }""",
        *counted(3, 1, 0, 5),
    ),
    "loop_runs_while_a_condition_holds": parsed(
        """g (float[a] x) => (float[] y, int64[] steps) <bool yes = {1}, float limit = {50}> {
            y, steps = Loop ("", yes, x) <body = b (int64 i, bool c, float[] s)
                => (bool d, float[] t, int64 step) {
                t = Add (s, s)
                size = ReduceL1 <keepdims = 0> (t)
                d = Less (size, limit)
                step = Identity (i)
            }>
        }""",
        *vectors(1, 9, 4),
    ),
    "loop_slices_by_its_index": parsed(
        """g (float[a] x, int64 n) => (float[] sums) <bool yes = {1}, int64[1] first = {0}> {
            sums = Loop (n, yes) <body = b (int64 i, bool c) => (bool d, float total) {
                d = Identity (c)
                end = Unsqueeze (i, first)
                part = Slice (x, first, end)
                total = ReduceSum <keepdims = 0> (part)
            }>
        }""",
        *counted(4, 1, 7),
    ),
    "loop_fills_a_sequence": parsed(
        """g (float[a] x, int64 n) => (float[] y) <bool yes = {1}> {
            none = SequenceEmpty ()
            all = Loop (n, yes, none) <body = b (int64 i, bool c, seq(float[]) s)
                => (bool d, seq(float[]) t) {
                d = Identity (c)
                item = Gather (x, i)
                scaled = Mul (x, item)
                t = SequenceInsert (s, scaled)
            }>
            y = ConcatFromSequence <axis = 1, new_axis = 1> (all)
        }""",
        *counted(2, 5, 2, 1),
    ),
    "scan_backwards_along_a_later_axis": parsed(
        """g (float[a, b] x) => (float[] last, float[] y) <int64[1] one = {1}> {
            start = ReduceMax <keepdims = 0> (x, one)
            last, y = Scan (start, x) <num_scan_inputs = 1, scan_input_axes = [1],
                scan_input_directions = [1], scan_output_axes = [-1],
                body = b (float[] s, float[] item) => (float[] t, float[] u) {
                t = Sub (item, s)
                u = Mul (t, start)
            }>
        }""",
        *({"x": normal(*shape)} for shape in [(3, 5), (1, 1), (2, 2)]),
    ),
    "sizes_from_data_broadcast": parsed(
        """g (float[a] x) => (float[] y) <float zero = {0}> {
            top = ReduceMax (x)
            is_top = Equal (x, top)
            is_positive = Greater (x, zero)
            one = Compress (x, is_top)
            some = Compress (x, is_positive)
            y = Sub (some, one)
        }""",
        *vectors(9, 12, 7),
    ),
    "one_name_for_two_sizes": parsed(
        "g (float[a] x, float[a] z) => (float[] y) { y = Concat <axis = 0> (x, z) }",
        *({"x": normal(a), "z": normal(b)} for a, b in [(2, 2), (2, 3), (0, 1)]),
    ),
    "input_of_unknown_rank": parsed(
        "g (float[] x) => (float[] y) { t = Transpose (x) y = Flatten (t) }",
        *({"x": normal(*shape)} for shape in [(3,), (2, 3, 4), (2, 2)]),
    ),
    "squeeze_without_axes": parsed(
        "g (float[a, 1, b] x) => (float[] y) { y = Squeeze (x) }",
        *({"x": normal(a, 1, b)} for a, b in [(2, 3), (1, 3), (1, 1), (0, 2)]),
    ),
    "functions_pass_attributes_on": parsed(
        """g (float[a] x) => (float[] y) { t = local.Twice <slope = 0.5> (x) y = local.Leak (t) }
        <domain: "local", opset_import: ["": 21, "local": 1]>
        Twice <slope> (x) => (y) {
            t = local.Leak <slope: float = @slope> (x)
            y = local.Leak <slope: float = @slope> (t)
        }
        <domain: "local", opset_import: ["": 21]>
        Leak <slope: float = 0.25> (x) => (y) { y = LeakyRelu <alpha: float = @slope> (x) }""",
        *vectors(6, 1),
    ),
}
