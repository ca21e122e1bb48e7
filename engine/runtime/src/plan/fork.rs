//! A plan for a forked child, from the one that it has inherited.
//!
//! Weights and the built-ins' kernels are plain memory, which the child shares. A plugin's kernels
//! may hold the parent's threads and connections, so they are created again.

use std::sync::Arc;

use super::control::Flow;
use super::{Action, Plan, Step};
use crate::base::{Error, ErrorKind, Result};
use crate::operator::OperatorInfo;
use crate::operator::host::{Kernel, Known, NodeSpec, PredictorSettings};

/// What a plugin's kernel was created from.
pub(super) struct Recipe {
    spec: NodeSpec,
    inputs: Vec<Option<Known>>,
    outputs: Vec<Known>,
    released: Vec<usize>,
}

impl Recipe {
    pub(super) fn new<'k>(
        spec: &NodeSpec,
        inputs: &[Option<&Known>],
        outputs: impl Iterator<Item = &'k Known>,
        released: &[usize],
    ) -> Self {
        let (inputs, outputs) = (inputs.iter().map(|it| it.cloned()).collect(), outputs.cloned());
        Self { spec: spec.clone(), inputs, outputs: outputs.collect(), released: released.into() }
    }

    fn create(&self, settings: &PredictorSettings) -> Result<Action> {
        let (old, opset) = (&self.spec.operator.info, Some(self.spec.opset));
        let (operator, _) = settings.catalog.find(&old.domain, &old.name, opset).map_err(|_| {
            Error::new(ErrorKind::Unavailable, "its plugin failed to load after the fork")
        })?;
        let spec = NodeSpec { operator, ..self.spec.clone() };
        let different = || Error::misuse("it behaves differently after the fork");
        let counts = |it: &OperatorInfo| [it.inputs.len(), it.outputs.len(), it.attrs.len()];
        (counts(old) == counts(&spec.operator.info)).then_some(()).ok_or_else(different)?;
        let inputs: Vec<_> = self.inputs.iter().map(Option::as_ref).collect();
        let (mut kernel, released) = Kernel::create(&spec, settings, &inputs, None, None)?;
        (released == self.released).then_some(()).ok_or_else(different)?;
        if spec.operator.has_unproven_inference() {
            kernel.expect(&inputs, self.outputs.iter());
        }
        let kernel = Arc::new(kernel);
        let pooled = kernel.new_pooled_states(&settings.resources.reaper);
        Ok(Action::Call(kernel, pooled))
    }
}

impl Plan {
    /// The same plan for the engine of `settings`. This one must never be dropped.
    pub(crate) fn after_fork(&self, settings: &PredictorSettings) -> Result<Self> {
        self.forked(settings).inspect(|plan| plan.reserve_callees(settings))
    }

    fn forked(&self, settings: &PredictorSettings) -> Result<Self> {
        let step = |step: &Step| Ok(Step { action: step.forked(settings)?, ..step.clone() });
        Ok(Self {
            steps: self.steps.iter().map(step).collect::<Result<_>>()?,
            inputs: self.inputs.clone(),
            homes: self.homes.clone(),
            outputs: self.outputs.clone(),
            inferred: self.inferred.clone(),
            reads: self.reads.clone(),
            ordered_steps: self.ordered_steps.clone(),
            segments: self.segments.clone(),
            bundles: self.bundles.clone(),
            _weights: vec![],
            ..*self
        })
    }
}

impl Step {
    fn forked(&self, settings: &PredictorSettings) -> Result<Action> {
        if let Some(flow) = self.flow() {
            let mut bodies = flow.bodies.clone();
            for plan in bodies.iter_mut().flat_map(|body| &mut body.plan) {
                *plan = Arc::new(plan.forked(settings)?);
            }
            let (kind, origin) = (flow.kind.clone(), flow.origin.clone());
            return Ok(Action::Control(Arc::new(Flow { kind, origin, bodies })));
        }
        match (self.kernel().filter(|it| it.gpu().is_none()), &self.recipe) {
            (None, _) => Err(Error::new(ErrorKind::Device, "CUDA cannot be used after a fork")),
            (_, Some(recipe)) => recipe.create(settings).map_err(|error| recipe.spec.blame(error)),
            (Some(kernel), None) if kernel.operator.info.plugin.is_none() => {
                Ok(self.action.clone())
            }
            _ => Err(Error::misuse("the predictor was not made to survive a fork")),
        }
    }
}
