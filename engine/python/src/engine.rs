//! The engine of a process: its settings, its plugins, and planning.

use std::ffi::OsString;
use std::mem::ManuallyDrop;
use std::path::PathBuf;

use opweave::{Config, Graph, Isolation, LoadOptions, PortInfo, PredictorOptions, hosted};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::error::{self, OrRaise};
use crate::predictor::{Planned, Predictor};
use crate::{operator, queue, wait};

#[pyclass(frozen, module = "opweave._opweave")]
pub(crate) struct Engine(pub(crate) ManuallyDrop<opweave::Engine>);

/// The types that a port allows, whether it is optional, and whether it is variadic.
type PortDescription = (String, Vec<&'static str>, bool, bool);

#[pymethods]
impl Engine {
    /// Follows the environment. In a forked child it has the plugins of `parent`.
    #[new]
    fn new(py: Python<'_>, parent: Option<&Self>) -> PyResult<Self> {
        let queue = queue::open();
        // With the GIL, so that no Python thread changes the environment meanwhile.
        let mut config = Config::from_env().or_raise(py)?;
        queue.set_level(config.log);
        if hosted::is_worker() {
            // An operator's own predictors are isolated with it, and its host has these.
            (config.custom_op_isolation, config.custom_op_path) = (Isolation::None, vec![]);
            config.profile = None;
        }
        let parent = parent.map(Self::handle);
        let start = move || {
            let engine = opweave::Engine::new(config)?;
            parent.inspect(|parent| engine.inherit_plugins(parent));
            opweave::Result::Ok(Self(ManuallyDrop::new(engine)))
        };
        wait::for_job(py, start)?.or_raise(py)
    }

    fn custom_op_path(&self) -> Vec<OsString> {
        self.0.config().custom_op_path.iter().map(OsString::from).collect()
    }

    fn isolates_by_default(&self) -> bool {
        self.0.config().custom_op_isolation == Isolation::Process
    }

    fn load_custom_op_path(&self, py: Python<'_>) -> PyResult<()> {
        let engine = self.handle();
        // SAFETY: whoever starts the program vouches for the plugins in its environment.
        wait::for_job(py, move || unsafe { engine.load_custom_op_path() })?.or_raise(py)
    }

    /// Returns the options that must not be stored.
    fn load_plugin(
        &self,
        py: Python<'_>,
        path: PathBuf,
        options: Vec<(String, String)>,
        isolated: Option<bool>,
        replaceable: bool,
    ) -> PyResult<Vec<String>> {
        let mut how = LoadOptions::default();
        (how.options, how.isolated, how.replaceable) = (options, isolated, replaceable);
        let engine = self.handle();
        // SAFETY: a program vouches for the plugins that it names, as for the modules it imports.
        let load = move || unsafe { engine.load_plugin_and_list_secrets(&path, &how) };
        wait::for_job(py, load)?.or_raise(py)
    }

    /// Adds one operator, or none, as a plugin, in place of the last that had this name.
    fn register(
        &self,
        py: Python<'_>,
        name: &str,
        plugin: &str,
        definition: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        let operator = definition.map(operator::describe).transpose()?;
        py.detach(|| {
            hosted::register(&self.0, name, plugin, |it| {
                operator.map_or(Ok(()), |operator| it.add(operator)).map_err(error::from_sdk)
            })
        })
        .or_raise(py)
    }

    /// An operator's ports and attributes, whether it is pure, and its backward operator.
    fn describe<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyDict>> {
        let info = py.detach(|| hosted::describe(&self.0, name, None)).or_raise(py)?;
        let port = |port: &PortInfo| -> PortDescription {
            let types = port.types.iter().map(|dtype| dtype.name()).collect();
            (port.name.clone(), types, port.optional, port.variadic)
        };
        let attrs = info.attrs.iter().map(|it| (&it.name, it.kind, it.list, it.required));
        let dict = PyDict::new(py);
        dict.set_item("inputs", info.inputs.iter().map(port).collect::<Vec<_>>())?;
        dict.set_item("outputs", info.outputs.iter().map(port).collect::<Vec<_>>())?;
        dict.set_item("attrs", attrs.collect::<Vec<_>>())?;
        dict.set_item("backward", &info.backward)?;
        dict.set_item("opset", info.first_opset.max(1))?;
        Ok(dict)
    }

    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (stats, dict) = (py.detach(|| self.0.scheduler().stats()), PyDict::new(py));
        dict.set_item("cpu_threads", stats.cpu_threads)?;
        dict.set_item("custom_op_threads", stats.custom_op_threads)?;
        dict.set_item("peak_custom_op_threads", stats.peak_custom_op_threads)?;
        dict.set_item("pending", stats.pending)?;
        dict.set_item("queued_cpu", stats.queued_cpu)?;
        dict.set_item("queued_custom_op", stats.queued_custom_op)?;
        dict.set_item("waited_for_cap", stats.waited_for_cap.as_secs_f64())?;
        dict.set_item("held_back_by_limits", stats.held_back_by_limits)?;
        dict.set_item("waited_for_limits", stats.waited_for_limits.as_secs_f64())?;
        dict.set_item("worker_restarts", stats.worker_restarts)?;
        Ok(dict)
    }

    /// Also returns the files that the graph was read from.
    fn predictor(
        &self,
        py: Python<'_>,
        graph: PathBuf,
        sizes: (Option<usize>, usize),
        device: (Option<String>, Vec<String>),
        seed: u64,
        outputs: Option<Vec<String>>,
    ) -> PyResult<(Predictor, Vec<OsString>)> {
        let ((math_threads, max_batch), (device, device_outputs)) = (sizes, device);
        let mut options = PredictorOptions::default();
        (options.math_threads, options.seed, options.survives_fork) = (math_threads, seed, true);
        options.device = device.as_deref().map(str::parse).transpose().or_raise(py)?;
        options.device_outputs = device_outputs;
        let engine = self.handle();
        let plan = move || {
            let graph = outputs.into_iter().fold(Graph::load(graph)?, Graph::only_outputs);
            let files = graph.files().iter().map(OsString::from).collect();
            Ok((Planned::new(engine.predictor_with(graph, &options)?, max_batch)?, files))
        };
        let (planned, files) = wait::for_job(py, plan)?.or_raise(py)?;
        Ok((Predictor::new(planned), files))
    }

    /// A predictor of the parent process, for this engine. `child` is the number of the fork.
    fn inherit(&self, py: Python<'_>, predictor: &Predictor, child: u64) -> PyResult<Predictor> {
        let inherit = || predictor.planned.like(predictor.planned.after_fork(&self.0, child)?);
        py.detach(inherit).or_raise(py).map(Predictor::new)
    }

    fn check_device(&self, py: Python<'_>, device: Option<&str>) -> PyResult<()> {
        let device = device.map_or(Ok(self.0.config().device), str::parse).or_raise(py)?;
        py.detach(|| self.0.check_device(device)).or_raise(py)
    }

    fn write_profile(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.write_profile()).or_raise(py)
    }
}

impl Engine {
    fn handle(&self) -> opweave::Engine {
        opweave::Engine::clone(&self.0)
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
        if self.0.scheduler().stats().pending == 0 {
            // SAFETY: nothing uses it after this.
            let engine = unsafe { ManuallyDrop::take(&mut self.0) };
            // A thread that has run Python code takes the GIL as it ends.
            Python::try_attach(|py| py.detach(|| drop(engine)));
        }
    }
}
