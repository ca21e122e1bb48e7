//! Calling one operator, with no graph around it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{Engine, Predictor, RunOptions};
use crate::base::{Reaper, Result, ensure};
use crate::exec::PendingRun;
use crate::graph::{Body, Dim, Graph, Node, Outputs};
use crate::operator::host::{NodeSpec, PredictorSettings};
use crate::operator::{CallCache, CallKey, MOST_OUTPUTS, attrs};
use crate::plan::Plan;
use crate::tensor::Tensor;

/// An engine's single calls. Each is a run of a graph of one node.
pub(super) struct Calls {
    pub(super) plans: Arc<CallCache<(Arc<Plan>, Arc<PredictorSettings>)>>,
    /// How many there have been, for their seeds.
    count: AtomicU64,
}

impl Calls {
    pub(super) fn new(reaper: Reaper) -> Self {
        Self { plans: CallCache::new(reaper), count: AtomicU64::new(0) }
    }
}

impl Engine {
    /// Starts one node on tensors, which go to its ports in their order; `None` omits an optional
    /// one. Outputs have their ports' names, and those of a variadic port their positions.
    ///
    /// Calls with the same node, types and ranks share a kernel and its pooled state. Ordered state
    /// lasts for one call, and each call has a seed of its own.
    ///
    /// ```
    /// use opweave::{Config, Engine, Node, RunOptions, Tensor};
    ///
    /// let engine = Engine::new(Config::default())?;
    /// let node = Node::new("leak", "LeakyRelu").attr("alpha", 0.5);
    /// let pending = engine.call(node, [Tensor::from(vec![-2_f32, 3.0])], &RunOptions::default());
    /// assert_eq!(pending.wait()?["Y"].data::<f32>()?, [-1.0, 3.0]);
    /// # Ok::<(), opweave::Error>(())
    /// ```
    pub fn call(
        &self,
        node: Node,
        inputs: impl IntoIterator<Item: Into<Option<Tensor>>>,
        options: &RunOptions,
    ) -> PendingRun {
        let inputs: Vec<_> = inputs.into_iter().map(Into::into).collect();
        match self.predictor_for(node, &inputs) {
            Ok(predictor) => {
                let names = predictor.inputs().iter().map(|input| input.name());
                predictor.run_async(names.zip(inputs.into_iter().flatten()), options)
            }
            Err(error) => PendingRun::start(Err(error), self.0.clone()),
        }
    }

    fn predictor_for(&self, node: Node, inputs: &[Option<Tensor>]) -> Result<Predictor> {
        let plan = |dim: fn(usize) -> Dim| {
            let predictor = self.predictor(self.graph_around(node.clone(), inputs, dim)?)?;
            Ok((predictor.plan.clone(), predictor.settings.clone()))
        };
        let key = self.key(&node, inputs);
        let kept =
            key.and_then(|key| self.0.calls.plans.get_or_make(key, |_| plan(|_| Dim::Any)).ok());
        // A model, a mistake, or an operator that insists on knowing its sizes.
        let (plan, settings) = kept.map_or_else(|| plan(Dim::Fixed), Ok)?;
        Ok(Predictor::over(self, plan, settings, self.0.calls.count.fetch_add(1, Relaxed)))
    }

    fn key(&self, node: &Node, inputs: &[Option<Tensor>]) -> Option<CallKey> {
        let Body::Operator { domain, name } = &node.body else { return None };
        // After a fork, no lock may be touched.
        let is_plain = node.inputs.is_empty() && node.subgraphs.is_empty();
        (is_plain && !self.scheduler().is_inherited()).then_some(())?;
        let (operator, opset) =
            self.0.resources.registry.catalog().get(domain, name, node.opset)?;
        let attrs = attrs::resolve(&operator.info, &node.attrs).ok()?;
        let ports = operator.info.outputs.len();
        let num_outputs = if let Outputs::Count(count) = node.outputs { count } else { ports };
        let spec = NodeSpec { name: node.name.clone().into(), operator, opset, attrs, num_outputs };
        Some(CallKey::new(spec, inputs, node.device.unwrap_or(self.config().device)))
    }

    fn graph_around(
        &self,
        node: Node,
        inputs: &[Option<Tensor>],
        dim: fn(usize) -> Dim,
    ) -> Result<Graph> {
        let name = &node.name;
        ensure!(
            node.inputs.is_empty(),
            "node `{name}` is called on tensors, so it names no inputs"
        );
        let (mut graph, mut sources) = (Graph::new(), vec![String::new(); inputs.len()]);
        for (position, (tensor, source)) in inputs.iter().zip(&mut sources).enumerate() {
            let Some(tensor) = tensor else { continue };
            // Longer than the node's name, and so different from it.
            *source = format!("input {position} of {name}");
            graph = graph.input(source, tensor.dtype(), tensor.shape().iter().copied().map(dim));
        }
        for (position, output) in self.output_names(&node)?.iter().enumerate() {
            graph = graph.output(output, &format!("{name}.{position}"));
        }
        Ok(graph.node(node.inputs(sources)))
    }

    fn output_names(&self, node: &Node) -> Result<Vec<String>> {
        let (operator, _) = match &node.body {
            Body::Graph(model) => return Ok(model.outputs.iter().map(|it| it.0.clone()).collect()),
            Body::Operator { domain, name } => {
                self.0.resources.registry.catalog().find(domain, name, node.opset)?
            }
        };
        let ports = &operator.info.outputs;
        let count = if let Outputs::Count(count) = node.outputs { count } else { ports.len() };
        let name = |position: usize| match ports.get(position).filter(|port| !port.variadic) {
            Some(port) => port.name.clone(),
            None => position.to_string(),
        };
        // Planning refuses a count past the limit.
        Ok((0..count.min(MOST_OUTPUTS)).map(name).collect())
    }
}
