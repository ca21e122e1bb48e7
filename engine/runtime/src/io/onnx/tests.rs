//! Models put together from the reader's own messages.

use super::proto::AttributeType;
use super::proto::Kind;
use super::*;
use crate::graph::extent::MOST_NODES;
use crate::graph::{Body, Input, Outputs};
use crate::io::testing::{assert_refused, assert_survives_damage, write};
use crate::tensor::{DType, bf16, f16};

/// A message with these fields set.
macro_rules! message {
    ($type:ident { $($field:ident: $value:expr),* }) => {
        proto::$type { $($field: $value,)* ..Default::default() }
    };
}

fn encode(message: impl Message) -> Bytes {
    message.encode_to_vec().into()
}

fn model(graph: proto::Graph) -> proto::Model {
    let opset_import = vec![proto::OperatorSet { domain: "ai.onnx".into(), version: 17 }];
    message!(Model { graph: Some(graph), opset_import: opset_import })
}

fn parse(file: Bytes) -> Result<Graph> {
    let folder = tempfile::tempdir().unwrap();
    Graph::load(write(&folder, "model.onnx", file))
}

fn load(graph: proto::Graph) -> Result<Graph> {
    parse(encode(model(graph)))
}

fn node(domain: &str, operator: &str, attributes: Vec<proto::Attribute>) -> Bytes {
    encode(message!(Node {
        domain: domain.into(),
        op_type: operator.into(),
        input: vec!["x".into(), String::new(), "w".into()],
        output: vec![format!("{operator}_out")],
        attribute: attributes.into_iter().map(encode).collect()
    }))
}

fn attr(name: &str, kind: AttributeType, value: proto::Attribute) -> proto::Attribute {
    proto::Attribute { name: name.into(), r#type: kind as i32, ..value }
}

fn value(name: &str, kind: Kind) -> Bytes {
    encode(proto::ValueInfo { name: name.into(), r#type: Some(proto::Type { value: Some(kind) }) })
}

fn floats(dim: Vec<proto::Dimension>) -> Kind {
    Kind::Tensor(proto::TensorType { elem_type: 1, shape: Some(proto::Shape { dim }) })
}

fn weight(data_type: i32, tensor: proto::Tensor) -> proto::Graph {
    let tensor = proto::Tensor { name: "w".into(), data_type, ..tensor };
    message!(Graph { initializer: vec![encode(tensor)] })
}

fn sample() -> proto::Graph {
    let dims = vec![
        message!(Dimension { dim_param: "batch".into() }),
        message!(Dimension { dim_value: Some(0) }),
        message!(Dimension { dim_value: Some(-1) }),
        message!(Dimension {}),
    ];
    let axes = attr("axes", AttributeType::Ints, message!(Attribute { ints: vec![1, -1] }));
    let mode = attr("mode", AttributeType::String, message!(Attribute { s: "up".into() }));
    proto::Graph {
        node: vec![node("", "Clip", vec![axes, mode]), node("my.ops", "Constant", vec![])],
        input: vec![value("x", floats(dims)), value("w", floats(vec![]))],
        output: vec![value("Clip_out", floats(vec![]))],
        ..weight(1, message!(Tensor { dims: vec![1], raw_data: vec![0, 0, 128, 63].into() }))
    }
}

#[test]
fn a_model_becomes_a_graph() {
    let graph = load(sample()).unwrap();
    assert!(graph.inputs.iter().map(Input::to_string).eq(["f32 [batch, 0, ?, ?]"]));
    assert_eq!(graph.constants, [("w".into(), vec![1.0_f32].into())]);
    assert_eq!(graph.outputs, [("Clip_out".into(), "Clip_out".into())]);

    let [clip, custom] = &graph.nodes[..] else { panic!("{graph:?}") };
    assert_eq!((&*clip.name, clip.opset), ("Clip_out", Some(17)));
    assert_eq!(clip.attrs, [("axes".into(), [1, -1].into()), ("mode".into(), "up".into())].into());
    assert!(clip.inputs.iter().map(|(_, source)| source).eq(["x", "", "w"]));
    assert!(matches!(&clip.outputs, Outputs::Named(names) if names == &["Clip_out"]));
    assert!(matches!(&custom.body, Body::Operator { domain, .. } if domain == "my.ops"));
    assert_eq!(custom.opset, None);
}

#[test]
fn typed_fields_give_their_values() {
    let int32 = |value| message!(Tensor { int32_data: vec![value] });
    let text = Tensor::from_strings(&[], &["é"]).unwrap();
    for (data_type, tensor, expected) in [
        (1, message!(Tensor { float_data: vec![1.5] }), Tensor::scalar(1.5_f32)),
        (3, int32(-5), Tensor::scalar(-5_i8)),
        (7, message!(Tensor { int64_data: vec![i64::MIN] }), Tensor::scalar(i64::MIN)),
        (8, message!(Tensor { string_data: vec!["é".into()] }), text),
        (9, int32(1), Tensor::scalar(true)),
        (10, int32(0xbc00), Tensor::scalar(f16::NEG_ONE)),
        (11, message!(Tensor { double_data: vec![0.1] }), Tensor::scalar(0.1_f64)),
        (12, message!(Tensor { uint64_data: vec![7] }), Tensor::scalar(7_u32)),
        (16, int32(0x3f80), Tensor::scalar(bf16::ONE)),
    ] {
        assert_eq!(load(weight(data_type, tensor)).unwrap().constants[0].1, expected);
    }
}

#[test]
fn constant_nodes_become_constants() {
    let constant = |name, kind, value| {
        let node = vec![node("", "Constant", vec![attr(name, kind, value)])];
        load(message!(Graph { node: node })).map(|mut graph| {
            assert!(graph.nodes.is_empty());
            graph.constants.remove(0).1
        })
    };
    let t = encode(message!(Tensor { data_type: 2, int32_data: vec![9] }));
    let tensor = constant("value", AttributeType::Tensor, message!(Attribute { t: t }));
    assert_eq!(tensor.unwrap(), Tensor::scalar(9_u8));
    let float = constant("value_float", AttributeType::Float, message!(Attribute { f: 0.5 }));
    assert_eq!(float.unwrap(), Tensor::scalar(0.5_f32));
    let ints = constant("value_ints", AttributeType::Ints, message!(Attribute {})).unwrap();
    assert_eq!((ints.dtype(), ints.shape()), (DType::I64, &[0][..]));
    let mistyped = constant("value_int", AttributeType::Float, message!(Attribute { f: 0.5 }));
    assert_refused(mistyped, "`value_int` is not a valid value");
}

#[test]
fn unsupported_things_become_gaps() {
    let branches = attr("branches", AttributeType::Graphs, message!(Attribute {}));
    let sequence_of = |kind| {
        Kind::Sequence(proto::Holder { elem_type: encode(proto::Type { value: Some(kind) }) })
    };
    let nested = value("x", sequence_of(sequence_of(Kind::Opaque(Bytes::new()))));
    let sparse = value("x", Kind::SparseTensor(Bytes::new()));
    for (graph, place, reason) in [
        (weight(14, message!(Tensor {})), "initializer `w`", "element type complex64"),
        (weight(99, message!(Tensor {})), "initializer `w`", "element type 99"),
        (message!(Graph { input: vec![nested] }), "input `x`", "containers inside containers"),
        (message!(Graph { output: vec![sparse] }), "output `x`", "sparse inputs and outputs"),
        (
            message!(Graph { node: vec![node("", "Switch", vec![branches])] }),
            "node `Switch_out`: attribute `branches`",
            "lists of graphs",
        ),
    ] {
        let gap = load(graph).unwrap().unsupported.reasons.pop_first().unwrap();
        assert!(gap.0.starts_with(reason) && gap.1 == place, "{gap:?}");
    }
}

#[test]
fn sizes_are_not_trusted() {
    for (data_type, tensor, expected) in [
        (1, message!(Tensor { dims: vec![1 << 40], raw_data: "1234".into() }), "bytes, not 4"),
        (8, message!(Tensor { dims: vec![1 << 40] }), "elements, not 0"),
        (1, message!(Tensor { dims: vec![1 << 40, 1 << 40] }), "too many elements"),
        (1, message!(Tensor { dims: vec![-1] }), "not a shape"),
        (1, message!(Tensor { dims: vec![1; 33] }), "rank 33"),
        (2, message!(Tensor { int32_data: vec![256] }), "does not fit u8"),
    ] {
        assert_refused(load(weight(data_type, tensor)), expected);
    }
    let nodes = vec![Bytes::new(); MOST_NODES + 1];
    assert_refused(load(message!(Graph { node: nodes })), "limit of 1000000 nodes");
}

#[test]
fn damage_is_survived() {
    assert_survives_damage(&encode(model(sample())), |file| parse(Bytes::copy_from_slice(file)));
    // Each of these bytes opens a group inside the one before.
    assert_refused(parse(vec![0x0b; 100_000].into()), "not an ONNX model");
    assert_refused(parse("version https://git-lfs.github.com/spec/v1\n".into()), "git lfs pull");
}
