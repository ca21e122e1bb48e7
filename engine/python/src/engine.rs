//! The engine of a process: its settings, its plugins, and planning.

use std::ffi::OsString;
use std::mem;
use std::path::PathBuf;

use opweave::{Config, Graph, LoadOptions, PredictorOptions};
use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::predictor::Predictor;
use crate::{queue, wait};

#[pyclass(frozen, module = "opweave._opweave")]
pub(crate) struct Engine(opweave::Engine);

#[pymethods]
impl Engine {
    /// Follows the environment, and loads `CUSTOM_OP_PATH`. In a forked child it has the plugins of
    /// `parent`.
    #[new]
    fn new(py: Python<'_>, parent: Option<&Self>) -> PyResult<Self> {
        let queue = queue::open();
        // With the GIL, so that no Python thread changes the environment meanwhile.
        let config = Config::from_env().or_raise(py)?;
        queue.set_level(config.log);
        let parent = parent.map(|parent| parent.0.clone());
        let start = move || {
            let engine = opweave::Engine::new(config)?;
            if let Some(parent) = &parent {
                engine.inherit_plugins(parent);
                if parent.config().custom_op_path == engine.config().custom_op_path {
                    return Ok(Self(engine));
                }
            }
            // SAFETY: whoever starts the program vouches for the plugins in its environment.
            unsafe { engine.load_custom_op_path() }.map(|()| Self(engine))
        };
        wait::for_job(py, start)?.or_raise(py)
    }

    /// Returns the options that must not be stored.
    fn load_plugin(
        &self,
        py: Python<'_>,
        path: PathBuf,
        options: Vec<(String, String)>,
        isolated: Option<bool>,
    ) -> PyResult<Vec<String>> {
        let mut how = LoadOptions::default();
        (how.options, how.isolated) = (options, isolated);
        let engine = self.0.clone();
        // SAFETY: a program vouches for the plugins that it names, as for the modules it imports.
        let load = move || unsafe { engine.load_plugin_and_list_secrets(&path, &how) };
        wait::for_job(py, load)?.or_raise(py)
    }

    /// Also returns the files that the graph was read from.
    fn predictor(
        &self,
        py: Python<'_>,
        graph: PathBuf,
        math_threads: Option<usize>,
        device: Option<&str>,
        seed: u64,
    ) -> PyResult<(Predictor, Vec<OsString>)> {
        let mut options = PredictorOptions::default();
        (options.math_threads, options.seed, options.survives_fork) = (math_threads, seed, true);
        options.device = device.map(str::parse).transpose().or_raise(py)?;
        let engine = self.0.clone();
        let plan = move || {
            let graph = Graph::load(graph)?;
            let files = graph.files().iter().map(OsString::from).collect();
            engine.predictor_with(graph, &options).map(|planned| (planned, files))
        };
        let (planned, files) = wait::for_job(py, plan)?.or_raise(py)?;
        Ok((Predictor::new(planned), files))
    }

    /// A predictor of the parent process, for this engine. `child` is the number of the fork.
    fn inherit(&self, py: Python<'_>, predictor: &Predictor, child: u64) -> PyResult<Predictor> {
        py.detach(|| predictor.planned.after_fork(&self.0, child)).or_raise(py).map(Predictor::new)
    }

    fn check_device(&self, py: Python<'_>, device: Option<&str>) -> PyResult<()> {
        let device = device.map_or(Ok(self.0.config().device), str::parse).or_raise(py)?;
        py.detach(|| self.0.check_device(device)).or_raise(py)
    }

    fn write_profile(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.write_profile()).or_raise(py)
    }
}

/// Names the command that starts a worker process.
#[pyfunction]
pub(crate) fn set_default_worker(command: Vec<OsString>) {
    opweave::set_default_worker(command);
}

/// Serves a plugin if this process was started as a worker, and returns whether it was.
#[pyfunction]
pub(crate) fn serve_if_worker(py: Python<'_>) -> bool {
    py.detach(opweave::serve_if_worker)
}

impl Drop for Engine {
    /// Nobody is left to want the work of an engine that is still busy as the interpreter exits.
    /// So it is kept, since dropping it would wait for that work.
    fn drop(&mut self) {
        if self.0.scheduler().stats().pending > 0 {
            mem::forget(self.0.clone());
        }
    }
}
