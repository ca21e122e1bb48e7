//! The example plugins, with the pipelines that they ship.

mod check;
mod experts;
mod generation;
mod image;
mod lookup;
mod nms;
mod probe;
mod redis;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::Duration;

use opweave::{Engine, Error, ErrorKind, Graph, Predictor, Tensor};
use opweave_tests::{built, load, plugin, root};

fn folder(example: &str) -> PathBuf {
    root().join("plugins/examples").join(example)
}

/// Loads an example that is written in Rust, and plans a graph.
fn predictor(engine: &Engine, example: &str, graph: Graph) -> opweave::Result<Predictor> {
    load(engine, &plugin(example))?;
    engine.predictor(graph)
}

fn strings(strings: &[impl AsRef<[u8]>]) -> Tensor {
    Tensor::from_strings(&[strings.len()], strings).unwrap()
}

/// A stopped run reports at once, whether or not its operators have ended.
fn wait_for_calls_to_end(engine: &Engine) {
    while engine.scheduler().stats().pending > 0 {
        thread::sleep(Duration::from_millis(1));
    }
}

#[track_caller]
fn assert_error(error: &Error, kind: ErrorKind, words: &str) {
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

/// The lines that `opweave START LIBRARY ARGUMENTS` prints, with single spaces.
fn opweave(folder: &Path, start: &str, library: &Path, arguments: &str) -> Vec<String> {
    let mut command = Command::new(built("opweave"));
    command.env_clear().current_dir(folder).args(start.split(' ')).arg(library);
    let output = command.args(arguments.split_whitespace()).output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|b| String::from_utf8_lossy(b));
    assert!(output.status.success(), "{stdout}{stderr}");
    stdout.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

/// The rows of the table that the `pipeline.toml` in a folder prints, also if its plugin is isolated.
fn run_pipeline(folder: &Path, library: &Path, arguments: &str) -> Vec<String> {
    let [here, isolated] = ["", "--isolate"].map(|flag| -> Vec<_> {
        let lines =
            opweave(folder, "run pipeline.toml --plugin", library, &format!("{flag} {arguments}"));
        lines.into_iter().filter(|line| line.starts_with('[')).collect()
    });
    assert_eq!(here, isolated);
    here
}
