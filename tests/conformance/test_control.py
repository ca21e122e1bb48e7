"""If, Loop and Scan against ONNX Runtime, in the corners that the node tests leave out."""

import numpy as np
import onnx.parser
import pytest
from runner import EngineError, compare
from versus import agree_on, ours

RNG = np.random.default_rng(0)


def parse(text, opset=18):
    imports = f'opset_import: ["" : {opset}, "local" : 1]'
    return onnx.parser.parse_model(f"<ir_version: 9, {imports}>{text}")


@pytest.mark.parametrize("limits", ["most, go", 'most, ""', '"", go'])
@pytest.mark.parametrize(("most", "go"), [(0, True), (-1, True), (2, True), (9, True), (9, False)])
def test_a_loop_ends_by_its_count_or_its_condition(limits, most, go):
    model = parse(f"""
        g (int64 most, bool go, float[2] x) => (float[] last, float[] each, string[] words) {{
            last, each, words = Loop({limits}, x) <body = b (int64 i, bool c, float[2] v)
                => (bool more, float[2] next, float[2] v, string word) {{
                three = Constant<value_int = 3>()
                more = Less(i, three)
                next = Add(v, x)
                word = Cast<to = 8>(i)
            }}>
        }}""")
    agree_on(model, {"most": np.array(most), "go": np.array(go), "x": np.array([1, 2], "f")})


def test_a_trip_number_is_a_vector_if_it_is_declared_so():
    model = parse("""
        g (int64 most) => (int64[] each) {
            each = Loop(most, "") <body = b (int64[1] i, bool[1] c) => (bool[1] d, int64[1] j) {
                d = Identity(c)
                j = Concat<axis = 0>(i)
            }>
        }""")
    agree_on(model, {"most": np.array(3)})


@pytest.mark.parametrize("axes", [(0, 0), (1, 2), (-1, 1), (2, -1)])
@pytest.mark.parametrize("directions", [(0, 0), (1, 0), (0, 1)])
@pytest.mark.parametrize("kind", ["float", "string"])
def test_a_scan_goes_along_any_axis_either_way(axes, directions, kind):
    model = parse(f"""
        g (int64 zero, {kind}[2, 3, 4] x) => (int64 count, {kind}[] all) {{
            count, all = Scan(zero, x) <num_scan_inputs = 1,
                scan_input_axes = [{axes[0]}], scan_output_axes = [{axes[1]}],
                scan_input_directions = [{directions[0]}],
                scan_output_directions = [{directions[1]}],
                body = b (int64 n, {kind}[] slice) => (int64 m, {kind}[] turned) {{
                    size = Size(slice)
                    m = Add(n, size)
                    turned = Transpose(slice)
                }}>
        }}""")
    x = RNG.standard_normal((2, 3, 4), "f")
    agree_on(model, {"zero": np.array(0), "x": x if kind == "float" else x.astype(str).astype("O")})


@pytest.mark.parametrize("direction", [0, 1])
def test_a_scan_of_opset_8_pads_its_shorter_rows(direction):
    text = f"""
        g (int64[2] lengths, float[2, 3] first, float[2, 4, 3] x) => (float[] last, float[] all) {{
            last, all = Scan(lengths, first, x) <num_scan_inputs = 1, directions = [{direction}],
                body = b (float[3] sum, float[3] row) => (float[3] next, float[3] each) {{
                    next = Add(sum, row)
                    each = Neg(next)
                }}>
        }}"""
    first, x = RNG.standard_normal((2, 3), "f"), RNG.standard_normal((2, 4, 3), "f")
    agree_on(parse(text, 8), {"lengths": np.array([4, 2]), "first": first, "x": x})


@pytest.mark.parametrize("flag", [False, True])
def test_functions_and_subgraphs_hold_each_other(flag):
    model = parse("""
        g (bool flag, float[2] x) => (float[] z) {
            y = local.Pick<slope = 0.5>(flag, x)
            z = If(flag) <
                then_branch = t () => (float[] a) { a = local.Pick<slope = 3.0>(flag, y) },
                else_branch = e () => (float[] a) { a = local.Twice(y) }>
        }
        <domain: "local", opset_import: ["" : 18, "local" : 1]>
        Pick<slope>(c, v) => (w) {
            n = Neg(v)
            w = If(c) <
                then_branch = t () => (float[] p) { p = LeakyRelu<alpha: float = @slope>(n) },
                else_branch = e () => (float[] q) { q = local.Twice(n) }>
        }
        <domain: "local", opset_import: ["" : 18]>
        Twice(v) => (w) {
            two = Constant<value_float = 2.0>()
            w = Mul(v, two)
        }""")
    agree_on(model, {"flag": np.array(flag), "x": np.array([1, -2], "f")})


def test_what_a_body_declares_is_only_a_hint():
    model = parse("""
        g (int64 most, float[1] x) => (float[1] last) {
            last = Loop(most, "", x) <body = b (int64 i, bool c, float[1] v)
                => (bool c, float[1] w) {
                w = Concat<axis = 0>(v, v)
            }>
        }""")
    found = ours(model, {"most": np.array(3), "x": np.ones(1, "f")})
    compare(found, {"last": np.ones(8, "f")})


def test_a_condition_has_one_element():
    model = parse("""
        g (bool[N] flag) => (bool[] y) {
            y = If(flag) <then_branch = t () => (bool[] a) { a = Not(flag) },
                          else_branch = e () => (bool[] a) { a = Not(flag) }>
        }""")
    with pytest.raises(EngineError, match=r"the condition must be one bool, not bool \[2\]"):
        ours(model, {"flag": np.ones(2, bool)})
