//! A graph in Graphviz's DOT language.

use crate::api::Engine;
use crate::base::Result;
use crate::graph::{Body, Graph, Names, Target};
use crate::operator::info::full_name;

/// The most characters in a line of a label. Graphviz refuses very long strings.
const LONGEST_LINE: usize = 120;
/// The most constants that a node's label lists.
const MOST_CONSTANTS: usize = 8;

impl Engine {
    /// Draws a graph in Graphviz's DOT language. A model or a loop in it is one node, constants are listed in
    /// the nodes that use them, and a node whose operator the engine lacks is red.
    pub fn draw(&self, graph: &Graph) -> Result<String> {
        let (names, catalog) = (Names::of(graph)?, self.0.resources.registry.catalog());
        let mut statements = vec!["node [shape=box]".to_owned()];
        for (at, input) in graph.inputs.iter().enumerate() {
            let label = label(&[input.name.clone(), input.to_string()]);
            statements.push(format!("input{at} [{label}, shape=ellipse]"));
        }
        for (at, node) in graph.nodes.iter().enumerate() {
            let (what, style) = match &node.body {
                Body::Graph(_) => ("model".into(), ", shape=box3d"),
                Body::Operator { domain, name } => {
                    let is_missing = catalog.get(domain, name, node.opset).is_none();
                    (full_name(domain, name), if is_missing { ", color=red" } else { "" })
                }
            };
            let vertex =
                Vertex { id: format!("node{at}"), lines: vec![what, node.name.clone()], style };
            statements.extend(vertex.statements(graph, &names, node.sources())?);
        }
        for (at, (name, source)) in graph.outputs.iter().enumerate() {
            let (id, lines) = (format!("output{at}"), vec![name.clone()]);
            let vertex = Vertex { id, lines, style: ", shape=ellipse, style=bold" };
            statements.extend(vertex.statements(graph, &names, [source.as_str()].into_iter())?);
        }
        Ok(format!("digraph {{\n  {}\n}}\n", statements.join("\n  ")))
    }
}

/// Identifiers are our own, so that the user's text appears only in labels.
struct Vertex {
    id: String,
    lines: Vec<String>,
    style: &'static str,
}

impl Vertex {
    /// The vertex, and the edges that lead to it.
    fn statements<'g>(
        self,
        graph: &Graph,
        names: &Names<'g>,
        sources: impl Iterator<Item = &'g str>,
    ) -> Result<Vec<String>> {
        let Self { id, mut lines, style } = self;
        let (mut edges, mut constants) = (vec![], vec![]);
        for source in sources.filter(|source| !source.is_empty()) {
            match names.find(source)? {
                Target::Input(at) => edges.push(format!("input{at} -> {id}")),
                Target::Position(at, _) => edges.push(format!("node{at} -> {id}")),
                Target::Port(at, port) => {
                    edges.push(format!("node{at} -> {id} [{}]", label(&[port.into()])));
                }
                Target::Constant(at) => {
                    constants.push(format!("{source}: {}", graph.constants[at].1))
                }
                Target::Unsupported => constants.push(format!("{source}: not supported")),
            }
        }
        let more = constants.len().saturating_sub(MOST_CONSTANTS);
        lines.extend(constants.into_iter().take(MOST_CONSTANTS));
        lines.extend((more > 0).then(|| format!("and {more} more")));
        edges.insert(0, format!("{id} [{}{style}]", label(&lines)));
        Ok(edges)
    }
}

/// In a label, Graphviz gives a meaning to backslashes and to HTML's entities.
fn label(lines: &[String]) -> String {
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        '&' => "&amp;".into(),
        _ if c.is_control() => format!("\\{}", c.escape_debug()),
        _ => c.into(),
    };
    let line = |line: &String| {
        let mut characters = line.chars();
        let shown: String = characters.by_ref().take(LONGEST_LINE).map(escape).collect();
        shown + characters.next().map_or("", |_| "...")
    };
    format!("label=\"{}\"", lines.iter().map(line).collect::<Vec<_>>().join("\\n"))
}
