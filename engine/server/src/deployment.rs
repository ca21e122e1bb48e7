//! What is served: an engine and its graphs, which a reload replaces together.

use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use hyper::StatusCode;
use opweave::{BatchOptions, Batcher, Engine, Predictor};
use tokio::sync::Mutex;
use tokio::task;

use crate::metrics::Counters;
use crate::refusal::{Refusal, Result};
use crate::secrets::Secrets;
use crate::values;

/// Every graph has just this one.
pub(crate) const VERSION: &str = "1";
/// How long a call that no request waits for may hold up the end of its engine.
const GRACE: Duration = Duration::from_secs(2);

/// An engine, and the graphs that it serves.
pub struct Deployment {
    pub(crate) models: Vec<Arc<Model>>,
    secrets: Arc<Secrets>,
    pub(crate) engine: Engine,
}

pub(crate) struct Model {
    pub(crate) name: String,
    pub(crate) batcher: Batcher,
    pub(crate) max_batch: usize,
    pub(crate) secrets: Arc<Secrets>,
    pub(crate) counters: Counters,
    /// The end of the latest check, and what it found.
    health: Mutex<(Instant, Result<(), String>)>,
}

impl Deployment {
    /// `options` are the values of the plugins' options, which no client is shown.
    pub fn new(engine: Engine, options: impl IntoIterator<Item = String>) -> Self {
        Self { models: vec![], secrets: Arc::new(Secrets::new(options)), engine }
    }

    /// Adds a graph of that engine, or says why it cannot be served.
    pub fn add(
        &mut self,
        name: &str,
        predictor: Predictor,
        options: &BatchOptions,
    ) -> Result<(), String> {
        // The protocol's paths have other meanings for these.
        let is_reserved = ["", ".", "..", "stats"].contains(&name);
        if is_reserved || self.model(name, "").is_ok() {
            let why = if is_reserved { "cannot be part of a path" } else { "is taken" };
            return Err(format!("the name {name:?} {why}; give it another, as in NAME=GRAPH"));
        }
        let mut inputs = predictor.inputs().iter().filter(|input| !input.is_optional());
        if let Some(input) = inputs.find(|input| values::name_of(input.dtype()).is_none()) {
            return Err(format!(
                "input `{}` is {input}, which the protocol cannot carry",
                input.name()
            ));
        }
        self.models.push(Arc::new(Model {
            name: name.into(),
            batcher: Batcher::new(predictor, options)
                .map_err(|error| format!("{error}; serve it without --max-batch"))?,
            max_batch: options.max_batch,
            secrets: self.secrets.clone(),
            counters: Counters::default(),
            health: Mutex::new((Instant::now(), Ok(()))),
        }));
        Ok(())
    }

    pub(crate) fn model(&self, name: &str, version: &str) -> Result<&Arc<Model>> {
        let missing = |why| Refusal::new(StatusCode::NOT_FOUND, why);
        let model = self.models.iter().find(|model| model.name == name).ok_or_else(|| {
            let known: Vec<_> = self.models.iter().map(|model| &model.name).collect();
            missing(format!("there is no model {name:?}; there are {known:?}"))
        })?;
        match version {
            "" | VERSION => Ok(model),
            _ => Err(missing(format!("model {name:?} has only the version {VERSION}"))),
        }
    }

    /// Frees it once its requests have ended. That waits for threads, so it gets one of its own.
    pub(crate) fn retire(self: Arc<Self>) -> io::Result<JoinHandle<()>> {
        let is_in_use = |it: &Arc<Self>| {
            Arc::strong_count(it) > 1 || it.models.iter().any(|it| Arc::strong_count(it) > 1)
        };
        thread::Builder::new().name("opweave-retire".into()).spawn(move || {
            while is_in_use(&self) {
                thread::sleep(Duration::from_millis(20));
            }
            self.shut_down();
        })
    }

    pub(crate) fn shut_down(&self) {
        _ = self.engine.scheduler().shutdown(Instant::now() + GRACE);
        _ = self.engine.write_profile().inspect_err(|error| tracing::error!("{error}"));
    }
}

impl Model {
    pub(crate) fn predictor(&self) -> &Predictor {
        self.batcher.predictor()
    }

    /// Why it is not ready, if so. Callers that come during a check share its result.
    pub(crate) async fn health(&self) -> Result<(), String> {
        let (asked, mut latest) = (Instant::now(), self.health.lock().await);
        if latest.0 <= asked {
            let batcher = self.batcher.clone();
            let found = match task::spawn_blocking(move || batcher.check_health()).await {
                Ok(found) => found.map_err(|error| self.secrets.hide(&error.to_string())),
                Err(panic) => Err(panic.to_string()),
            };
            if let (Ok(()), Err(why)) = (&latest.1, &found) {
                tracing::warn!("model {:?} is not ready: {why:?}", self.name);
            }
            *latest = (Instant::now(), found);
        }
        latest.1.clone()
    }
}
