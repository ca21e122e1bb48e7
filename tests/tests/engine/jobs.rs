//! How a job forms its batches. The command's tests have the rest.

use std::fs;
use std::sync::{Arc, Mutex};

use opweave::{DType, Engine, Graph, Job, Node};
use opweave_plugin::{Call, Operator, Port};

use crate::{register, threaded};

/// The lengths of the texts of a file in which a few are long.
fn lengths() -> Vec<usize> {
    (0..3000).map(|at| if at % 250 == 7 { 2000 } else { 20 + at * 7919 % 100 }).collect()
}

/// Runs them through an operator that gives each one's length, or a row as long as the batch's longest.
/// Returns the lengths in each batch, and the lines of the output.
fn run(engine: &Engine, is_pure: bool, pads: bool) -> (Vec<Vec<usize>>, Vec<String>) {
    let batches = Arc::new(Mutex::new(vec![]));
    let seen = batches.clone();
    let kernel = move |call: &Call| {
        let lengths: Vec<_> = call.input(0)?.strings()?.iter().map(<[u8]>::len).collect();
        let width = if pads { lengths.iter().max().unwrap() / 100 + 1 } else { 1 };
        let rows = call.output::<i64>(0, &[lengths.len(), width])?.chunks_mut(width);
        rows.zip(&lengths).for_each(|(row, &length)| row.fill(length as i64));
        seen.lock().unwrap().push(lengths);
        Ok(())
    };
    let operator = Operator::new("test", "Length").input(Port::new("x")).output(Port::new("y"));
    let operator = if is_pure { operator.pure() } else { operator };
    register(engine, operator.cpu(move |_| Ok(kernel.clone())));
    let graph = Graph::new().input("x", DType::String, ["batch"]);
    let graph = graph.node(Node::new("y", "test.Length").inputs(["x"])).output("y", "y");

    let (folder, mut job) = (tempfile::tempdir().unwrap(), Job::default());
    let [data, output] = ["a.txt", "out.jsonl"].map(|name| folder.path().join(name));
    fs::write(&data, lengths().iter().map(|&it| "a".repeat(it) + "\n").collect::<String>())
        .unwrap();
    (job.data, job.output) = (vec![data], Some(output.clone()));
    assert_eq!(engine.predictor(graph).unwrap().run_job(&job).unwrap().written, 3000);
    let batches = batches.lock().unwrap().clone();
    (batches, fs::read_to_string(output).unwrap().lines().map(String::from).collect())
}

#[test]
fn texts_go_with_those_of_their_length_and_come_back_in_order() {
    threaded(|engine| {
        let (batches, lines) = run(engine, true, false);
        assert!(lines.into_iter().eq(lengths().iter().map(|it| format!(r#"{{"y":[{it}]}}"#))));
        let padded: usize = batches.iter().map(|it| it.len() * it.iter().max().unwrap()).sum();
        assert!(padded * 100 < lengths().iter().sum::<usize>() * 105, "{padded}");
        assert!(
            batches.len() < 110 && batches.iter().all(|it| it.len() <= 32),
            "{}",
            batches.len()
        );
    });
}

#[test]
fn an_operator_with_effects_sees_the_records_in_their_order() {
    threaded(|engine| assert!(run(engine, false, false).0.iter().eq(lengths().chunks(32))));
}

#[test]
fn an_output_that_is_padded_to_its_batch_is_as_without_sorting() {
    threaded(|engine| {
        let row = |batch: &[usize]| {
            let width = batch.iter().max().unwrap() / 100 + 1;
            batch
                .iter()
                .map(|&it| serde_json::json!({ "y": vec![it; width] }).to_string())
                .collect::<Vec<_>>()
        };
        assert!(run(engine, true, true).1.into_iter().eq(lengths().chunks(32).flat_map(row)));
    });
}
