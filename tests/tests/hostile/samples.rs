//! Sound files, for the fuzzer to start from.

use std::f32::consts::SQRT_2;

use opweave_tests::onnx::*;

/// The models read `w.bin`, which must hold this many floats.
pub(crate) const EXTERNAL_FLOATS: i64 = 32;

pub(crate) fn models() -> [Message; 7] {
    [attention(), spelled_out(), convolutions(), movements(), generators(), functions(), control()]
}

fn axis(line: &str, axis: i64) -> Message {
    node(line).attr("axis", attr::int(axis))
}

fn attention() -> Message {
    let initializers = [
        weights("table", &[70, 4]),
        weights("w", &[4, 4]),
        weights("bias", &[4]),
        integers("heads", &[2, 2]),
        integers("zero", &[0]),
        integers("two", &[2]),
    ];
    let nodes = [
        node("x = Gather(table,ids)"),
        node("p = MatMul(x,w)"),
        node("q = Add(p,bias)"),
        node("shape = Shape(q)"),
        node("outer = Slice(shape,zero,two)"),
        axis("target = Concat(outer,heads)", 0),
        node("split = Reshape(q,target)"),
        node("h = Transpose(split)").attr("perm", attr::ints(&[0, 2, 1, 3])),
        node("k = Transpose(split)").attr("perm", attr::ints(&[0, 2, 3, 1])),
        node("scores = MatMul(h,k)"),
        axis("soft = Softmax(scores)", -1),
        node("mixed = MatMul(soft,h)"),
        node("y = LayerNormalization(q,bias,bias)").attr("epsilon", attr::float(1e-5)),
        node("mean = ReduceMean(y)").attr("axes", attr::ints(&[1])),
    ];
    model(graph([value("ids", I64, "batch,3")], initializers, nodes, "mixed,mean"))
}

/// Layer normalisation, GELU and masked attention, as old exporters write them.
fn spelled_out() -> Message {
    let scalar = |(name, value): (_, f32)| tensor(name, F32, &[]).with(4, value);
    let scalars = [("two", 2.0), ("tiny", 1e-5), ("root", SQRT_2), ("one", 1.0), ("half", 0.5)];
    let initializers =
        scalars.map(scalar).into_iter().chain([weights("c", &[4]), weights("w", &[4, 4])]);
    let mean = |line| node(line).attr("axes", attr::ints(&[-1]));
    let nodes = [
        mean("mean = ReduceMean(x)"),
        node("centred = Sub(x,mean)"),
        node("squares = Pow(centred,two)"),
        mean("variance = ReduceMean(squares)"),
        node("safe = Add(variance,tiny)"),
        node("deviation = Sqrt(safe)"),
        node("standard = Div(centred,deviation)"),
        node("scaled = Mul(standard,c)"),
        node("normal = Add(scaled,c)"),
        node("product = MatMul(normal,w)"),
        node("dense = Add(product,c)"),
        node("narrow = Div(dense,root)"),
        node("erf = Erf(narrow)"),
        node("gate = Add(erf,one)"),
        node("gated = Mul(dense,gate)"),
        node("gelu = Mul(gated,half)"),
        node("q = Transpose(gelu)").attr("perm", attr::ints(&[0, 2, 1, 3])),
        node("k = Transpose(x)").attr("perm", attr::ints(&[0, 2, 3, 1])),
        node("v = Transpose(normal)").attr("perm", attr::ints(&[0, 2, 1, 3])),
        node("scores = MatMul(q,k)"),
        node("cooled = Div(scores,two)"),
        node("masked = Add(cooled,mask)"),
        axis("soft = Softmax(masked)", 3),
        node("mixed = MatMul(soft,v)"),
        node("y = Transpose(mixed)").attr("perm", attr::ints(&[0, 2, 1, 3])),
    ];
    let inputs = [value("x", F32, "batch,3,2,4"), value("mask", F32, "batch,1,1,3")];
    model(graph(inputs, initializers, nodes, "y"))
}

fn convolutions() -> Message {
    let initializers = [
        weights("w", &[2, 2, 3, 3]),
        weights("c", &[2]),
        weights("dense", &[3, 2]),
        integers("sizes", &[1, 2, 4, 4]),
    ];
    let window = |line| {
        node(line).attr("kernel_shape", attr::ints(&[3, 3])).attr("pads", attr::ints(&[1; 4]))
    };
    let nodes = [
        window("a = Conv(x,w,c)")
            .attr("group", attr::int(1))
            .attr("dilations", attr::ints(&[1, 1])),
        node("b = BatchNormalization(a,c,c,c,c)"),
        node("r = Relu(b)"),
        window("m = MaxPool(r)").attr("strides", attr::ints(&[2, 2])),
        window("t = ConvTranspose(m,w)"),
        node("u = Resize(t,,,sizes)").attr("mode", attr::text("linear")),
        window("v = AveragePool(u)"),
        node("g = GlobalAveragePool(v)"),
        axis("f = Flatten(g)", 1),
        node("y = Gemm(f,dense)").attr("transB", attr::int(1)),
    ];
    model(graph([value("x", F32, "1,2,6,6")], initializers, nodes, "y"))
}

fn movements() -> Message {
    let initializers = [
        integers("pads", &[0, 1, 0, 1]),
        integers("parts", &[2, 3]),
        integers("one", &[1]),
        integers("shape", &[2, 2, 2]),
        tensor("at", I64, &[2, 1]).with_all(7, [1, 0]),
    ];
    let nodes = [
        node("p = Pad(x,pads)").attr("mode", attr::text("reflect")),
        axis("a,b = Split(p,parts)", 1),
        node("e = Expand(a,shape)"),
        node("t = Tile(e,shape)"),
        node("u = Unsqueeze(b,one)"),
        node("top,index = TopK(u,one)"),
        node("g = GatherND(b,at)"),
        node("s = ScatterND(b,at,g)"),
        axis("h = GatherElements(s,at)", 1),
        node("y = Einsum(a,b)").attr("equation", attr::text("ij,jk->ik")),
    ];
    model(graph([value("x", F32, "2,3")], initializers, nodes, "t,index,h,y"))
}

/// All of it is folded.
fn generators() -> Message {
    let constant = |line, value| node(line).attr("value_int", attr::int(value));
    let nodes = [
        constant("start = Constant()", 0),
        constant("end = Constant()", 3),
        constant("step = Constant()", 1),
        node("shape = Constant()").attr("value_ints", attr::ints(&[3, 3])),
        node("zeros = ConstantOfShape(shape)").attr("value", attr::tensor(weights("", &[1]))),
        node("range = Range(start,end,step)"),
        node("floats = Cast(range)").attr("to", attr::int(F32)),
        node("sums = CumSum(floats,start)"),
        node("less = Less(zeros,sums)"),
        node("chosen = Where(less,zeros,floats)"),
        node("upper = Trilu(chosen,step)"),
        node("y = MatMul(upper,zeros)"),
        node("at = NonZero(less)"),
    ];
    model(graph([], [], nodes, "y,at"))
}

fn control() -> Message {
    let subgraph = |inputs: &[&str], nodes: Vec<Message>, outputs| {
        attr::graph(graph(inputs.iter().map(|name| value(name, F32, "")), [], nodes, outputs))
    };
    let branches = node("w = If(go)")
        .attr("then_branch", subgraph(&[], vec![node("a = Add(v,x)")], "a"))
        .attr("else_branch", subgraph(&[], vec![], "v"));
    let body =
        subgraph(&["i", "go", "v"], vec![branches, node("more = Less(i,trips)")], "more,w,w");
    let sums = subgraph(&["sum", "row"], vec![node("next = Add(sum,row)")], "next,next");
    let nodes = [
        node("last,all = Loop(trips,,x)").attr("body", body),
        node("y,z = Scan(last,all)")
            .attr("body", sums)
            .attr("num_scan_inputs", attr::int(1))
            .attr("scan_output_axes", attr::ints(&[1])),
    ];
    model(graph([value("x", F32, "n,4")], [integers("trips", &[3])], nodes, "y,z"))
}

pub(crate) fn functions() -> Message {
    let leaky = node("y = LeakyRelu(x)").attr("alpha", attr::reference("slope"));
    let inner = function("y = my.Inner(x)", [leaky]).with(11, attr::float(0.5).with(1, "slope"));
    let call = node("t = my.Inner(x)").attr("slope", attr::reference("a"));
    let outer = function(
        "y,t,x = my.Outer(x,w,low)",
        [call, node("u = Add(t,w)"), node("y = Clip(u,low)")],
    );
    let branch = attr::graph(graph([], [], [node("y = my.Inner(x)")], "y"));
    let unused = function("y = my.Unused(x)", [node("y = If(x)").attr("then_branch", branch)]);
    let initializers = [
        external("w", &[4], "location=w.bin offset=16 length=16"),
        external("v", &[2, 4], "location=w.bin offset=64"),
    ];
    let nodes =
        [node("a = my.Outer(x,w)").attr("a", attr::float(2.0)), node("y,,z = my.Outer(a,v)")];
    let model = model(graph([value("x", F32, "n,4")], initializers, nodes, "y,z"));
    model.with_all(25, [inner, outer.with(9, opset("", 13)), unused])
}

/// It uses the model with functions, and a `.npy` file.
pub(crate) const PIPELINE: &str = r#"version = 1
outputs = { y = "parts.1", z = "m.z", s = "filled" }
inputs.x = { type = "f32", shape = ["batch", 4] }
[constants]
w = { type = "f32", shape = [4, 2], value = [1, 2, 3, 4, 5, 6, 7, 8.5] }
shape = { type = "i64", value = [2, 3] }
words = { type = "string", value = [["a"], ["b"]] }
bias = { file = "b.npy" }
[nodes]
m = { model = "model.onnx", inputs = { x = "x" } }
dense = { op = "Gemm", inputs = ["m.y", "w", "bias"], attrs = { alpha = 2, transB = false } }
parts = { op = "Split", inputs = ["dense"], attrs = { axis = 1 }, opset = 13, outputs = 2 }
filled = { op = "ConstantOfShape", inputs = ["shape"], attrs.value = { type = "u8", value = [7] } }
"#;

/// The elements of each array.
pub(crate) const ELEMENTS: [u8; 48] = [0; 48];

pub(crate) const NPY_HEADERS: [&str; 3] = [
    "{'descr': '<f4', 'fortran_order': False, 'shape': (6, 2), }",
    "{'descr': '>f8', 'fortran_order': True, 'shape': (3, 2), }",
    "{'descr': '<U2', 'fortran_order': False, 'shape': (3, 2), }",
];

pub(crate) const SAFETENSORS_HEADER: &str = r#"{"__metadata__":{"a":"b"},
"x":{"dtype":"F32","shape":[3,2],"data_offsets":[0,24]},
"n":{"dtype":"I64","shape":[3],"data_offsets":[24,48]}}"#;

pub(crate) const TABLE: &str = "x0,x1,n,s\n1.5,-2e3,7,\"a,\"\"b\"\"\nc\"\r\n0,3,8,é\n4,5,9,\n";

pub(crate) const JSON_LINES: &str = r#"{"x": [1.5, -2e3], "n": 7, "s": "a\u00e9\n", "more": {"k": [null]}}
{"s": "", "n": 8, "x": [0, 3]}
"#;

pub(crate) fn npy(header: &str, elements: &[u8]) -> Vec<u8> {
    [b"\x93NUMPY\x02\0", &(header.len() as u32).to_le_bytes()[..], header.as_bytes(), elements]
        .concat()
}

pub(crate) fn safetensors(header: &str, elements: &[u8]) -> Vec<u8> {
    [&header.len().to_le_bytes(), header.as_bytes(), elements].concat()
}
