//! Checking a run's inputs, and the plan for a run that is given optional ones.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::base::{Error, Result, ensure};
use crate::graph::{Dim, Graph, Input, container_name, item_types};
use crate::operator::host::PredictorSettings;
use crate::plan::{Home, Plan, PlanOptions};
use crate::tensor::Tensor;
use crate::tensor::memory::Pool;

/// For a graph whose constants a run may replace. Most runs replace none, so their plan folds and
/// packs them. The first run that does gets a second plan, in which they are all inputs.
pub(super) struct OptionalInputs {
    graph: Arc<Graph>,
    defaults: Vec<Tensor>,
    plan: Mutex<Option<Arc<Plan>>>,
}

impl OptionalInputs {
    pub(super) fn of(graph: &Graph) -> Option<Arc<Self>> {
        graph.optional_inputs.first()?;
        let constants: HashMap<_, _> =
            graph.constants.iter().map(|(name, it)| (name, it)).collect();
        let defaults = graph.optional_inputs.iter().map(|input| constants[&input.name].clone());
        let (defaults, graph) = (defaults.collect(), Arc::new(graph.clone()));
        Some(Arc::new(Self { graph, defaults, plan: Mutex::default() }))
    }

    pub(super) fn unplanned(&self) -> Arc<Self> {
        let (graph, defaults) = (self.graph.clone(), self.defaults.clone());
        Arc::new(Self { graph, defaults, plan: Mutex::default() })
    }

    /// How many inputs come before them.
    pub(super) fn required(&self) -> usize {
        self.graph.inputs.len()
    }

    pub(super) fn declared(&self) -> &[Input] {
        &self.graph.optional_inputs
    }

    pub(super) fn plan(
        &self,
        settings: &Arc<PredictorSettings>,
        options: PlanOptions<'_>,
    ) -> Result<Arc<Plan>> {
        let mut plan = self.plan.lock();
        if let Some(plan) = &*plan {
            return Ok(plan.clone());
        }
        let options = PlanOptions { feeds_optional_inputs: true, ..options };
        Ok(plan.insert(Arc::new(Plan::new(Graph::clone(&self.graph), settings, options)?)).clone())
    }

    /// Completes what was given for the optional inputs.
    pub(super) fn fill_in(&self, given: &mut [Option<Tensor>]) {
        for (given, default) in given.iter_mut().zip(&self.defaults) {
            given.get_or_insert_with(|| default.clone());
        }
    }
}

/// Checks what was given for each of a plan's inputs.
pub(super) fn check(plan: &Plan, given: Vec<Option<Tensor>>) -> Result<Vec<Tensor>> {
    let check = |(input, tensor): (&'_ Input, Option<Tensor>)| {
        let name = &input.name;
        let tensor = tensor.or_else(|| input.is_optional.then(Tensor::none));
        let tensor =
            tensor.ok_or_else(|| Error::invalid(format!("input `{name}` ({input}) is missing")))?;
        let given = || match tensor.dtype() {
            dtype if dtype.is_container() => container_name(dtype, &item_types(&tensor)),
            _ => tensor.to_string(),
        };
        ensure!(input.takes(&tensor), "input `{name}` must be {input}, not {}", given());
        Ok(tensor)
    };
    let tensors = plan.inputs.iter().zip(given).map(check).collect::<Result<Vec<_>>>()?;
    if plan.ties_named_sizes {
        check_named_sizes(&plan.inputs, &tensors)?;
    }
    Ok(tensors)
}

/// Copies each input that is on a GPU, unless the plan can read it where it is. This blocks.
#[inline(never)]
pub(super) fn bring_home(plan: &Plan, tensors: &mut [Tensor], host: &Arc<Pool>) -> Result<()> {
    for ((tensor, home), input) in tensors.iter_mut().zip(&plan.homes).zip(&plan.inputs) {
        let brought = match home {
            _ if tensor.is_on_host() => continue,
            Home::Anywhere => continue,
            Home::Gpu(gpu) if gpu.owns(tensor) => continue,
            Home::Gpu(gpu) if gpu.device() == tensor.device() => gpu.adopt(tensor),
            Home::Gpu(_) | Home::Host => tensor.on_host_in(|bytes| host.storage(bytes)),
        };
        *tensor = brought.map_err(|error| error.context(format_args!("input `{}`", input.name)))?;
    }
    Ok(())
}

fn check_named_sizes(inputs: &[Input], tensors: &[Tensor]) -> Result<()> {
    let mut named_sizes = HashMap::new();
    for (input, tensor) in inputs.iter().zip(tensors) {
        for (dim, &size) in input.shape().unwrap_or_default().iter().zip(tensor.shape()) {
            let (Dim::Named(dim), name) = (dim, &input.name) else { continue };
            let (first, other) = *named_sizes.entry(dim).or_insert((size, name));
            ensure!(
                size == first,
                "the size `{dim}` is {first} in input `{other}`, but {size} in input `{name}`"
            );
        }
    }
    Ok(())
}
