//! Describing a graph without running it.

use std::sync::Arc;

use super::Engine;
use crate::base::Result;
use crate::graph::Graph;
use crate::plan::{self, GraphInfo};

impl Engine {
    /// Describes a graph. This works on one that the engine cannot run for lack of an operator or a
    /// type, but not on one that is wrong in itself.
    ///
    /// ```
    /// use opweave::{Config, DType, Engine, Graph, Node};
    ///
    /// let graph = Graph::new()
    ///     .input("x", DType::F32, ["batch"])
    ///     .node(Node::new("y", "Relu").inputs(["x"]))
    ///     .node(Node::new("z", "my.Filter").inputs(["y"]))
    ///     .output("y", "y");
    /// let info = Engine::new(Config::default())?.describe(&graph)?;
    /// assert_eq!(info.outputs[0].to_string(), "f32 [batch]");
    /// assert_eq!(info.missing, ["`my.Filter` (no loaded plugin has the domain `my`)"]);
    /// # Ok::<(), opweave::Error>(())
    /// ```
    pub fn describe(&self, graph: &Graph) -> Result<GraphInfo> {
        plan::describe(graph, &Arc::new(self.predictor_settings(None)?))
    }
}
