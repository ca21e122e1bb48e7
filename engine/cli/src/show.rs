//! `opweave show`.

use std::cmp::Reverse;
use std::path::PathBuf;

use indicatif::HumanBytes;
use opweave::{Config, Device, Graph, GraphInfo, ValueInfo};

use crate::Failure;
use crate::plugins::Plugins;
use crate::summary::table;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// A .toml pipeline or an .onnx model; hf://OWNER/REPO/FILE works wherever a file does
    graph: PathBuf,
    #[command(flatten)]
    plugins: Plugins,
    /// Draws the graph for Graphviz, as in `opweave show GRAPH --dot | dot -Tsvg`
    #[arg(long)]
    dot: bool,
}

/// Returns what to print.
pub(crate) fn show(mut config: Config, arguments: &Arguments) -> Result<String, Failure> {
    config.device = Device::Cpu; // describing needs no GPU
    let graph = Graph::load(&arguments.graph)?;
    let engine = arguments.plugins.engine(config)?;
    let shown = if arguments.dot { engine.draw(&graph) } else { engine.describe(&graph).map(text) };
    shown.map_err(|error| Failure::usage(format_args!("{}: {error}", arguments.graph.display())))
}

/// What is missing comes last, where a terminal still shows it.
fn text(info: GraphInfo) -> String {
    let value = |value: &ValueInfo| vec![value.name.clone(), value.to_string()];
    let mut operators: Vec<_> = info.operators.into_iter().collect();
    operators.sort_by_key(|&(_, count)| Reverse(count));
    let operators = operators.into_iter().map(|(name, count)| vec![name, count.to_string()]);
    let sections = [
        section("inputs", info.inputs.iter().map(value)),
        section("optional inputs", info.optional_inputs.iter().map(value)),
        section("outputs", info.outputs.iter().map(value)),
        section("operators", operators),
        format!("weights: {}\n", HumanBytes(info.weight_bytes as u64)),
        section("missing operators", info.missing.into_iter().map(|line| vec![line])),
        section("not supported", info.unsupported.into_iter().map(|line| vec![line])),
    ];
    sections.concat()
}

/// A heading and an indented table, or nothing if there are no rows.
fn section(heading: &str, rows: impl Iterator<Item = Vec<String>>) -> String {
    let rows: Vec<_> = rows.map(|row| [vec![String::new()], row].concat()).collect();
    if rows.is_empty() { String::new() } else { format!("{heading}:\n{}", table(&rows)) }
}
