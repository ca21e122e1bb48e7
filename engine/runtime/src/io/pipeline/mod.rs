//! Reads a pipeline file, and the files that it names, into a graph.
//!
//! Each file is read once, however often it is named, and nested pipelines wait on a stack of
//! their own, not on the thread's. An error names the innermost pipeline and its line.

mod data;
mod literal;
mod schema;
mod source;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::mem;
use std::path::PathBuf;
use std::sync::Arc;

use self::data::DataReader;
use self::schema::{InputType, Keyed, Table};
use self::source::Source;
use super::graph_file::GraphFormat;
use super::location::Location;
use super::onnx;
use crate::base::{Result, ensure};
use crate::graph::extent::{Extent, check_depth};
use crate::graph::{Body, Graph, Input, Node, Outputs};
use crate::operator::MOST_OUTPUTS;
use crate::tensor::check_rank;

pub(super) fn load(location: &Location) -> Result<Graph> {
    let mut loader = Loader::default();
    let mut current = loader.start(Source::read(location)?)?;
    loop {
        if let Some(inner) = loader.add_nodes(&mut current)? {
            let inner = loader.start(inner)?;
            loader.waiting.push(mem::replace(&mut current, inner));
        } else if let Some(outer) = loader.waiting.pop() {
            let OpenPipeline { identity, graph, extent, .. } = mem::replace(&mut current, outer);
            loader.models.insert(identity, (Arc::new(graph), extent));
        } else {
            return Ok(Graph {
                files: [loader.paths, loader.data.paths].concat(),
                ..current.graph
            });
        }
    }
}

/// A pipeline whose graph lacks some of its nodes.
struct OpenPipeline {
    source: Source,
    identity: Location,
    nodes: Table<Keyed<schema::Node>>,
    graph: Graph,
    extent: Extent,
}

/// What a node's `model` names.
enum Model {
    Finished(Arc<Graph>, Extent),
    Unread(Source),
}

#[derive(Default)]
struct Loader {
    /// The pipelines that contain the current one, outermost first.
    waiting: Vec<OpenPipeline>,
    /// The finished models, by their files' identities.
    models: HashMap<Location, (Arc<Graph>, Extent)>,
    data: DataReader,
    /// The files of the pipelines and the models.
    paths: Vec<PathBuf>,
}

impl Loader {
    /// Reads everything but the nodes.
    fn start(&mut self, source: Source) -> Result<OpenPipeline> {
        let file = source.parse()?;
        self.paths.push(source.path.clone());
        let mut graph = Graph::new();
        graph.outputs.extend(file.outputs);
        for (name, Keyed(declared)) in file.inputs {
            let input = input(name.get_ref(), declared);
            graph.inputs.push(input.map_err(source.blame_key("input", &name))?);
        }
        for (name, Keyed(data)) in file.constants {
            let value = self.data.constant(&source, name.get_ref(), data);
            let value = value.map_err(source.blame_key("constant", &name))?;
            graph.constants.push((name.into_inner(), value));
        }
        let (identity, extent) = (source.location.identity(), Extent::without_nodes(&graph));
        Ok(OpenPipeline { source, identity, nodes: file.nodes, graph, extent })
    }

    /// Adds the remaining nodes, or stops at one whose pipeline must be read first and returns that.
    fn add_nodes(&mut self, open: &mut OpenPipeline) -> Result<Option<Source>> {
        let OpenPipeline { source, identity, nodes, graph, extent } = open;
        for (name, Keyed(node)) in &nodes[graph.nodes.len()..] {
            let blame = source.blame_key("node", name);
            check_keys(node).map_err(blame)?;
            let (made, inner) = if let Some(path) = &node.model {
                let file = source.location.sibling(path).map_err(blame)?;
                let (model, inner) = match self.model(&file, identity).map_err(blame)? {
                    Model::Finished(model, extent) => (model, extent),
                    Model::Unread(pipeline) => return Ok(Some(pipeline)),
                };
                (Node::with_body(name.get_ref(), Body::Graph(model)), Some(inner))
            } else {
                (self.operator(source, name.get_ref(), node)?, None)
            };
            let device = node.device.as_deref().map(str::parse).transpose().map_err(blame)?;
            let made = Node { inputs: node.inputs.0.clone(), device, ..made };
            extent.add(Extent::of_node(&made, inner)).map_err(blame)?;
            graph.nodes.push(made);
        }
        Ok(None)
    }

    fn model(&mut self, file: &Location, user: &Location) -> Result<Model> {
        let identity = file.identity();
        if let Some((graph, extent)) = self.models.get(&identity) {
            return Ok(Model::Finished(graph.clone(), *extent));
        }
        let mut outer = self.waiting.iter().map(|open| &open.identity).chain([user]);
        ensure!(outer.all(|outer| *outer != identity), "{file} would contain itself");
        check_depth(self.waiting.len() + 1)?;
        match GraphFormat::of(file)? {
            GraphFormat::Pipeline => Source::read(file).map(Model::Unread),
            GraphFormat::Onnx => {
                let graph = Arc::new(onnx::read(file).map_err(file.blame())?);
                let extent = Extent::of(&graph).map_err(file.blame())?;
                self.paths.extend_from_slice(&graph.files);
                self.models.insert(identity, (graph.clone(), extent));
                Ok(Model::Finished(graph, extent))
            }
        }
    }

    fn operator(&mut self, source: &Source, name: &str, node: &schema::Node) -> Result<Node> {
        let mut made = Node::new(name, node.op.as_deref().unwrap_or_default());
        made.opset = node.opset;
        made.outputs = node.outputs.map_or(Outputs::Declared, |n| Outputs::Count(n as usize));
        for (key, value) in &node.attrs {
            if data::looks_like_file_name(source, value) {
                made.file_names.push(key.get_ref().clone());
            }
            let value =
                self.data.attribute(source, value).map_err(source.blame_key("attribute", key))?;
            made.attrs.insert(key.get_ref().clone(), value);
        }
        Ok(made)
    }
}

fn input(name: &str, schema::Input { r#type, shape }: schema::Input) -> Result<Input> {
    let InputType { is_optional, mut types } = r#type;
    let dtype = types.remove(0);
    ensure!(shape.is_none() || !dtype.is_container(), "a {dtype} has no `shape`");
    check_rank(shape.as_ref().map_or(0, Vec::len))?;
    let shape = shape.map(|sizes| sizes.into_iter().map(|size| size.0).collect());
    Ok(Input { item_types: types, is_optional, ..Input::new(name, dtype, shape) })
}

fn check_keys(node: &schema::Node) -> Result<()> {
    ensure!(node.op.is_some() != node.model.is_some(), "give either `op` or `model`");
    ensure!(
        node.op.is_some() || node.attrs.is_empty() && node.opset.or(node.outputs).is_none(),
        "`attrs`, `opset` and `outputs` go with `op`, not with `model`"
    );
    ensure!(node.opset.is_none_or(|opset| opset > 0), "`opset` must be at least 1");
    ensure!(
        node.outputs.is_none_or(|count| (0..=MOST_OUTPUTS as i64).contains(&count)),
        "`outputs` must be a count of at most {MOST_OUTPUTS}"
    );
    Ok(())
}
