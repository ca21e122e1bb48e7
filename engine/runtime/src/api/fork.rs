//! Going on in a forked child, for the Python package. An inherited engine has no threads, so the
//! child makes its own, with the parent's code and weights.

use std::mem;
use std::sync::Arc;

use super::{Engine, Predictor};
use crate::base::Result;
use crate::operator::host::{PredictorSettings, derive_seed};
use crate::operator::loader;

impl Engine {
    /// Sets up the plugin libraries of an engine that this process has inherited.
    #[doc(hidden)]
    pub fn inherit_plugins(&self, parent: &Self) {
        loader::inherit(&self.0.resources, &self.0.config, &parent.0.resources.registry);
    }
}

impl Predictor {
    /// A clone of an inherited predictor, on an engine that has inherited its plugins. `child` tells
    /// this process from the parent's other children, so that their seeds differ.
    #[doc(hidden)]
    pub fn after_fork(&self, engine: &Engine, child: u64) -> Result<Self> {
        let settings = engine.predictor_settings(self.math_threads)?;
        let settings = Arc::new(PredictorSettings { device: self.settings.device, ..settings });
        // Freeing what the two plans share would touch the parent's pools.
        mem::forget(self.plan.clone());
        let plan = Arc::new(self.plan.after_fork(&settings)?);
        let mut predictor =
            Self::over(engine, plan, settings, derive_seed(self.clone_seed(), child));
        (predictor.math_threads, predictor.origin) = (self.math_threads, self.origin.clone());
        predictor.optional = self.optional.as_ref().map(|optional| optional.unplanned());
        Ok(predictor)
    }
}
