//! The operators that a predictor's operators call, and the kernels made for them.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Inputs, Kernel, Known, NodeSpec, PredictorSettings, States};
use crate::base::{Device, Result};
use crate::operator::{CallKey, Operator};

/// A kernel, with its pooled states if it has any.
pub(crate) type Callee = (Arc<Kernel>, Option<Arc<States>>);

impl PredictorSettings {
    /// An operator that the predictor was made with, or else one that has been added since.
    pub(super) fn find(
        &self,
        domain: &str,
        name: &str,
        opset: Option<i64>,
    ) -> Result<(Arc<Operator>, i64)> {
        let found = self.catalog.find(domain, name, opset);
        found.or_else(|_| self.resources.registry.catalog().find(domain, name, opset))
    }

    /// The kernel and the states for a nested call. Ordered state lasts for that one call, since
    /// nested calls have no order.
    pub(super) fn callee(&self, spec: NodeSpec, inputs: &Inputs) -> Result<Callee> {
        let on_gpu = inputs.iter().flatten().find(|input| !input.is_on_host());
        let device = on_gpu.map_or(Device::Cpu, |input| input.device());
        let create = |key: &CallKey| self.create(key).map_err(|error| key.spec.blame(error));
        let (kernel, pooled) =
            self.callees.get_or_make(CallKey::new(spec, inputs, device), create)?;
        let states = pooled.or_else(|| kernel.new_states());
        Ok((kernel, states))
    }

    fn create(&self, CallKey { spec, inputs, device }: &CallKey) -> Result<Callee> {
        let known = |(dtype, rank)| Known {
            dtype: Some(dtype),
            shape: Some(SmallVec::from_elem(-1, rank)),
            constant: None,
        };
        let known: Vec<_> = inputs.iter().map(|input| input.map(known)).collect();
        let known: Vec<_> = known.iter().map(Option::as_ref).collect();
        spec.infer(&self.resources, &known)?;
        let gpu = self.resources.gpus.get(*device)?;
        let kernel = Arc::new(Kernel::create(spec, self, &known, gpu.as_ref(), None)?.0);
        let pooled = kernel.new_pooled_states(&self.resources.reaper);
        Ok((kernel, pooled))
    }
}
