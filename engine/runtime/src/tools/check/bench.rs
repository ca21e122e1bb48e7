//! The test bench: an engine whose memory has margins, and one call of an operator on it.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use opweave_abi as abi;

use super::cases::Case;
use super::margins::Margins;
use crate::api::{Engine, Predictor, RunOptions};
use crate::base::{Device, EngineType, Error, ErrorKind, Result};
use crate::graph::{Body, Graph, Node};
use crate::operator::Resources;
use crate::operator::host::NodeSpec;
use crate::operator::{Operator, attrs};
use crate::tensor::memory::{Limit, Pool};
use crate::tensor::{DType, Tensor};

/// How a call gets its inputs.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Feeding {
    /// With shapes that planning does not know, so that the kernel itself meets them.
    Plain,
    /// The same, to a kernel that has served the earlier calls of these types and attributes.
    Again,
    /// As the only references, so that the kernel may take them over.
    InPlace,
    /// As constants from this position on, and with known shapes.
    ConstantsFrom(usize),
}

/// Why a call gave no outputs.
pub(super) enum Mishap {
    /// It returned an error.
    Refused(Error),
    /// It damaged memory.
    Fault(String),
    /// It has not ended, so nothing more can be tried.
    Stuck(String),
}

impl From<Error> for Mishap {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

pub(super) struct Bench {
    pub(super) operator: Arc<Operator>,
    pub(super) engine: Engine,
    pub(super) margins: Arc<Margins>,
    pub(super) patience: Duration,
    /// For `Feeding::Again`: each with the case that it was made for.
    veterans: RefCell<Vec<(Case, Rc<Predictor>)>>,
}

impl Bench {
    /// A bench on the CPU, with the operators of `engine`.
    pub(super) fn with_margins(
        engine: &Engine,
        operator: Arc<Operator>,
        patience: Duration,
    ) -> Self {
        let margins = Arc::<Margins>::default();
        let (allocator, limit) = (margins.clone(), Limit::new(engine.config().memory_limit));
        let host = Pool::without_cache(limit, Box::new(move |size| allocator.allocate(size)));
        let (reaper, profile, is_naive, checks_inference) = Default::default();
        let resources = Resources {
            host,
            reaper,
            is_naive,
            checks_inference,
            profile,
            call_timeout: None,
            ..Resources::clone(&engine.0.resources)
        };
        let mut config = engine.config().clone();
        (config.engine_type, config.device) = (EngineType::Threaded, Device::Cpu);
        Self {
            operator,
            engine: Engine::over(config, resources),
            margins,
            patience,
            veterans: RefCell::default(),
        }
    }

    /// A bench on `engine` itself, whose memory has no margins.
    pub(super) fn on(engine: &Engine, operator: Arc<Operator>, patience: Duration) -> Self {
        Self {
            operator,
            engine: engine.clone(),
            margins: Arc::default(),
            patience,
            veterans: RefCell::default(),
        }
    }

    /// Makes a call. Unless it is fed `Again` it is planned anew, and so has the same state and seed.
    pub(super) fn call(&self, case: &Case, feeding: Feeding) -> Result<Vec<Tensor>, Mishap> {
        let mut inputs = self.copies(case)?;
        let predictor = match feeding {
            Feeding::Again => self.veteran(case)?,
            _ => Rc::new(self.plan(case, &inputs, feeding)?),
        };
        let is_fed = |name: &String| predictor.input(name).is_ok();
        let fed: Vec<_> = named(&inputs).filter(|(name, _)| is_fed(name)).collect();
        if feeding == Feeding::InPlace {
            inputs.clear();
        }
        let options = RunOptions {
            deadline: Instant::now().checked_add(self.patience),
            ..Default::default()
        };
        let outputs = predictor.run_async(fed, &options).wait();
        if outputs.as_ref().is_err_and(Error::is_late) {
            return Err(self.diagnose(predictor));
        }
        let tensors = outputs.map(|outputs| outputs.into_iter().map(|(_, tensor)| tensor));
        let outputs: Result<Vec<_>> =
            tensors.map(|tensors| tensors.take(case.num_outputs).collect());
        self.inspect(case, &inputs, outputs.as_deref().unwrap_or_default())?;
        Ok(outputs?)
    }

    fn veteran(&self, case: &Case) -> Result<Rc<Predictor>> {
        let mut veterans = self.veterans.borrow_mut();
        if let Some((_, predictor)) = veterans.iter().find(|(first, _)| first.is_same_node(case)) {
            return Ok(predictor.clone());
        }
        let predictor = Rc::new(self.plan(case, &case.call.inputs, Feeding::Plain)?);
        if predictor.inputs().iter().all(|input| input.shape().is_none()) {
            veterans.push((case.clone(), predictor.clone()));
        }
        Ok(predictor)
    }

    /// Copies of the inputs in the bench's memory.
    pub(super) fn copies(&self, case: &Case) -> Result<Vec<Option<Tensor>>> {
        let copy = |input| self.copy(input);
        case.call.inputs.iter().map(|input| input.as_ref().map(copy).transpose()).collect()
    }

    fn copy(&self, input: &Tensor) -> Result<Tensor> {
        let parts =
            input.all_parts().iter().map(|part| self.copy(part)).collect::<Result<Vec<_>>>()?;
        match (input.dtype(), &parts[..]) {
            (DType::Sequence, _) => Tensor::sequence(parts),
            (DType::Map, [keys, values]) => Tensor::map(keys.clone(), values.clone()),
            (DType::None, _) => Ok(Tensor::none()),
            _ => input.copy_in(|bytes| self.engine.0.resources.host.storage(bytes)),
        }
    }

    pub(super) fn plan(
        &self,
        case: &Case,
        inputs: &[Option<Tensor>],
        feeding: Feeding,
    ) -> Result<Predictor> {
        let info = &self.operator.info;
        let body = Body::Operator { domain: info.domain.clone(), name: info.name.clone() };
        let node = Node { attrs: case.call.attrs.clone(), ..Node::with_body("node", body) };
        let (mut graph, mut sources) = (Graph::new(), vec![String::new(); inputs.len()]);
        for (at, input) in inputs.iter().enumerate() {
            let (name, Some(input)) = (at.to_string(), input) else { continue };
            graph = match feeding {
                Feeding::ConstantsFrom(first) if at >= first => {
                    graph.constant(&name, input.clone())
                }
                Feeding::ConstantsFrom(_) => {
                    graph.input(&name, input.dtype(), input.shape().to_vec())
                }
                _ => graph.input_of_any_shape(&name, input.dtype()),
            };
            sources[at] = name;
        }
        graph = graph.node(node.inputs(sources).opset(info.first_opset).outputs(case.num_outputs));
        for output in (0..case.num_outputs).map(|at| format!("node.{at}")) {
            graph = graph.output(&output, &output);
        }
        // A graph needs an output, even if its operator has none.
        let planned =
            self.engine.predictor(graph.constant("unit", vec![0_u8]).output("unit", "unit"));
        match planned {
            // An operator may insist on knowing its shapes.
            Err(error)
                if error.kind() != ErrorKind::Panic
                    && !matches!(feeding, Feeding::ConstantsFrom(_)) =>
            {
                self.plan(case, inputs, Feeding::ConstantsFrom(usize::MAX))
            }
            planned => planned,
        }
    }

    /// The node of a call, for trying its parts one by one.
    pub(super) fn spec(&self, case: &Case) -> Result<NodeSpec> {
        let (operator, info) = (self.operator.clone(), &self.operator.info);
        let attrs = attrs::resolve(info, &case.call.attrs)?;
        let (opset, num_outputs) = (info.first_opset, case.num_outputs);
        Ok(NodeSpec { name: "node".into(), operator, opset, attrs, num_outputs })
    }

    /// Looks for writes beside any block, and to inputs that were not declared as mutated.
    pub(super) fn inspect(
        &self,
        case: &Case,
        inputs: &[Option<Tensor>],
        outputs: &[Tensor],
    ) -> Result<(), Mishap> {
        let operator = &self.operator;
        if let Some(overrun) = self.margins.sweep() {
            let is_it = |tensor: &Tensor| tensor.address() == overrun.block;
            let input = inputs.iter().position(|input| input.as_ref().is_some_and(is_it));
            let block = match (input, outputs.iter().position(is_it)) {
                (Some(at), _) => format!("input `{}`", operator.input(at).name),
                (_, Some(at)) => format!("output `{}`", operator.output(at).name),
                _ => format!("a block of {} bytes", overrun.size),
            };
            return Err(Mishap::Fault(format!("it writes {} of {block}", overrun.side)));
        }
        for (at, (after, before)) in inputs.iter().zip(&case.call.inputs).enumerate() {
            let (Some(after), Some(before)) = (after, before) else { continue };
            let port = operator.input(at);
            if is_changed(after, before) && !port.has(abi::PORT_MUTATED) {
                let name = &port.name;
                return Err(Mishap::Fault(format!(
                    "it writes to input `{name}`, which is read-only"
                )));
            }
        }
        Ok(())
    }

    /// Says why a call has not ended.
    fn diagnose(&self, predictor: Rc<Predictor>) -> Mishap {
        let running = self.engine.scheduler().snapshot().running;
        let has_returned = running.iter().all(|running| running.thread.is_none());
        std::mem::forget(predictor); // dropping its engine would wait for the call
        Mishap::Stuck(match self.operator.finishes_later && has_returned {
            true => {
                format!("it returns, but its token is not completed within {:?}", self.patience)
            }
            false => format!("it hangs: it has not returned after {:?}", self.patience),
        })
    }
}

fn is_changed(copy: &Tensor, original: &Tensor) -> bool {
    let Ok(bytes) = original.raw() else {
        return copy.all_parts().iter().zip(original.all_parts()).any(|(a, b)| is_changed(a, &b));
    };
    // SAFETY: the copy has this many bytes. Its own offsets, if it has any, may be damaged.
    bytes != unsafe { std::slice::from_raw_parts(copy.address(), bytes.len()) }
}

/// The given inputs, under the names that they have in the bench's graph.
pub(super) fn named(inputs: &[Option<Tensor>]) -> impl Iterator<Item = (String, Tensor)> {
    inputs.iter().enumerate().filter_map(|(at, input)| Some((at.to_string(), input.clone()?)))
}
