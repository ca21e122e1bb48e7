//! Seeded fuzzing of the parsers. `FUZZ_ROUNDS` sets how many requests each gets.

use std::env;

use opweave::{BatchOptions, Config, DType, Engine, Graph, Node};

use crate::body::Budget;
use crate::deployment::Model;
use crate::infer::Job;
use crate::refusal::Result;
use crate::{Deployment, grpc, rest};

const MOST_BYTES: usize = 4096;
const JSON: &str = r#"{"id": "a", "parameters": {"timeout": 7, "sequence_id": 0}, "inputs": [
    {"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [[1.5, -2e3], [3, "NaN"]]},
    {"name": "n", "datatype": "INT32", "shape": [1], "parameters": {"binary_data_size": 4}},
    {"name": "s", "datatype": "BYTES", "shape": [2], "parameters": {"binary_data_size": 11}}],
    "outputs": [{"name": "y", "parameters": {"binary_data": true}}]}"#;
const STRINGS: &[u8] = b"\x02\0\0\0ab\x01\0\0\0c";
/// What a change may put in.
const PIECES: [&[u8]; 14] = [
    b"[",
    b"]",
    b"-1",
    b"0",
    b"9223372036854775807",
    b"1e400",
    b"null",
    b"\"\\ud800\"",
    b"BOOL",
    b"FP16",
    b"\xff\xff\xff\xff",
    b"\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01",
    b"\x80",
    b"\0",
];

fn deployment() -> Deployment {
    let graph = Graph::new()
        .input("x", DType::F32, ["a", "b"])
        .input("n", DType::I64, ["c"])
        .input("s", DType::String, ["d"])
        .node(Node::new("y", "Neg").inputs(["x"]))
        .output("y", "y");
    let engine = Engine::new(Config::default()).unwrap();
    let mut deployment = Deployment::new(engine.clone(), []);
    deployment.add("m", engine.predictor(graph).unwrap(), &BatchOptions::default()).unwrap();
    deployment
}

fn field(number: u8, parts: &[&[u8]]) -> Vec<u8> {
    let bytes = parts.concat();
    [&[number << 3 | 2, bytes.len() as u8][..], &bytes].concat()
}

/// The same tensors as [`JSON`] has, as typed contents or as raw ones.
fn message(is_raw: bool) -> Vec<u8> {
    let floats = [1.5, -2e3, 3.0, f32::NAN].map(f32::to_le_bytes).concat();
    let input = |name: &str, datatype: &str, shape: &[u8], contents: Vec<u8>| {
        let contents = if is_raw { vec![] } else { field(5, &[&contents]) };
        let [name, datatype] = [(1, name), (2, datatype)].map(|it| field(it.0, &[it.1.as_bytes()]));
        field(5, &[&name, &datatype, &field(3, &[shape]), &contents])
    };
    let mut all = vec![
        field(1, &[b"m"]),
        field(4, &[&field(1, &[b"timeout"]), &field(2, &[&[2 << 3, 7]])]),
        input("x", "FP32", &[2, 2], field(6, &[&floats])),
        input("n", "INT32", &[1], vec![2 << 3, 9]),
        input("s", "BYTES", &[2], [field(8, &[b"ab"]), field(8, &[b"c"])].concat()),
        field(6, &[&field(1, &[b"y"])]),
    ];
    all.extend(
        [&floats, &[9, 0, 0, 0][..], STRINGS]
            .map(|raw| field(7, &[raw]))
            .into_iter()
            .filter(|_| is_raw),
    );
    all.concat()
}

/// Checks that `decode` reads the valid request, and that no change of it makes it panic or overreach.
fn fuzz(valid: &[u8], decode: impl Fn(&Model, &[u8]) -> Result<Job>) {
    let (deployment, mut state) = (deployment(), 0x9e37_79b9_7f4a_7c15_u64);
    let job = decode(&deployment.models[0], valid).unwrap();
    assert_eq!(job.inputs[0].1.data::<f32>().unwrap()[..3], [1.5, -2e3, 3.0]);
    assert_eq!(job.inputs[1].1.data::<i64>().unwrap(), [9]);
    assert!(job.inputs[2].1.strings().unwrap().eq([&b"ab"[..], b"c"]));
    assert_eq!((job.timeout.unwrap().as_micros(), job.outputs), (7, vec![("y".into(), true)]));

    let mut below = |bound: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) as usize % bound
    };
    let rounds = env::var("FUZZ_ROUNDS").map_or(20_000, |rounds| rounds.parse().unwrap());
    let mut accepted = 0;
    for _ in 0..rounds {
        let mut bytes = valid.to_vec();
        for _ in 0..=below(3) {
            let start = below(bytes.len() + 1);
            let range = start..(start + below(4)).min(bytes.len());
            let new = match below(4) {
                0 => range.clone().map(|_| below(256) as u8).collect(),
                1 => range.clone().map(|at| bytes[at] ^ 1 << below(8)).collect(),
                2 => PIECES[below(PIECES.len())].to_vec(),
                _ => valid[below(valid.len())..].iter().take(below(40)).copied().collect(),
            };
            bytes.splice(range, new);
        }
        match decode(&deployment.models[0], &bytes) {
            Ok(job) => {
                let elements: usize = job.inputs.iter().map(|it| it.1.len()).sum();
                assert!(elements <= bytes.len(), "{}", bytes.escape_ascii());
                accepted += 1;
            }
            Err(refusal) => assert!(refusal.status.is_client_error(), "{refusal:?}"),
        }
    }
    assert!((rounds / 50..rounds).contains(&accepted), "{accepted}");
}

#[test]
fn json_with_raw_tensors() {
    let raw = [&[9, 0, 0, 0], STRINGS].concat();
    fuzz(&[JSON.as_bytes(), &raw].concat(), |model, body| {
        rest::request::decode((model, MOST_BYTES), body, body.len().checked_sub(raw.len()))
    });
}

#[test]
fn protobuf_with_typed_contents() {
    fuzz(&message(false), |model, message| {
        grpc::messages::address(message)?;
        grpc::messages::decode((model, MOST_BYTES), message)
    });
}

#[test]
fn a_frame_of_protobuf_with_raw_contents() {
    let (message, budget) = (message(true), Budget::new(1 << 20));
    fuzz(&[&[0, 0, 0, 0, message.len() as u8], &message[..]].concat(), |model, frame| {
        let encoding = Some("deflate".try_into().unwrap());
        let (message, _) = grpc::open(frame.into(), encoding, MOST_BYTES, budget.admit()?)?;
        grpc::messages::decode((model, MOST_BYTES), &message)
    });
    assert_eq!(budget.used(), 0);
}
