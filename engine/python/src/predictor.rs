//! Running a planned graph.
//!
//! Python runs signal handlers on the main thread, and only between the calls that it makes. So
//! that thread leaves a run to the pools, and waits in a way that Ctrl-C can interrupt. Waking
//! another thread would be most of a small run's time, though, so it computes a run itself if that
//! cannot block, and one with inputs as large was quick.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::process;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use opweave::{
    BatchOptions, Batcher, DType, Dim, Priority, RunOptions, Tensor, Tensors, ValueInfo,
};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};

use crate::arrays::Arrays;
use crate::error::{OrRaise, invalid};
use crate::pending::{Pending, PendingRun};
use crate::value::{self, Loan};
use crate::{job, kernel, wait};

/// Too short for anyone to interrupt, and long enough to hide the cost of waking a thread.
const QUICK: Duration = Duration::from_millis(10);

type Inputs = Vec<(String, Tensor)>;

/// A name, the types from the outside in as far as they are known, and the shape if it is.
type Description = (String, Vec<&'static str>, Option<Vec<Option<Size>>>);

#[derive(IntoPyObject)]
enum Size {
    #[pyo3(transparent)]
    Fixed(usize),
    #[pyo3(transparent)]
    Named(String),
}

/// A predictor, which may be behind a batcher of so many rows.
pub(crate) enum Planned {
    Plain(opweave::Predictor),
    Batched(Batcher, usize),
}

impl Planned {
    pub(crate) fn new(predictor: opweave::Predictor, max_batch: usize) -> opweave::Result<Self> {
        let mut options = BatchOptions::default();
        options.max_batch = max_batch;
        Ok(match max_batch {
            1 => Self::Plain(predictor),
            _ => Self::Batched(Batcher::new(predictor, &options)?, max_batch),
        })
    }

    /// Another predictor of the same graph, which is batched as this is.
    pub(crate) fn like(&self, other: opweave::Predictor) -> opweave::Result<Self> {
        Self::new(other, if let Self::Batched(_, max_batch) = *self { max_batch } else { 1 })
    }

    fn run_with(&self, inputs: Inputs, options: &RunOptions) -> opweave::Result<Tensors> {
        match self {
            Self::Plain(predictor) => predictor.run_with(inputs, options),
            Self::Batched(batcher, _) => batcher.run_async(inputs, options).wait(),
        }
    }

    fn run_async(&self, inputs: Inputs, options: &RunOptions) -> Pending {
        match self {
            Self::Plain(predictor) => Box::pin(predictor.run_async(inputs, options)),
            Self::Batched(batcher, _) => Box::pin(batcher.run_async(inputs, options)),
        }
    }
}

impl Deref for Planned {
    type Target = opweave::Predictor;

    fn deref(&self) -> &opweave::Predictor {
        match self {
            Self::Plain(predictor) => predictor,
            Self::Batched(batcher, _) => batcher.predictor(),
        }
    }
}

#[pyclass(frozen, module = "opweave._opweave")]
pub(crate) struct Predictor {
    pub(crate) planned: ManuallyDrop<Planned>,
    process: u32,
    never_waits: bool,
    /// Runs with fewer bytes of input than this are expected to be quick.
    quick_below: AtomicUsize,
}

#[pymethods]
impl Predictor {
    fn inputs(&self) -> Vec<Description> {
        self.planned.inputs().iter().map(|input| describe(&input.into())).collect()
    }

    fn outputs(&self) -> Vec<Description> {
        self.planned.outputs().iter().map(describe).collect()
    }

    fn input_types(&self, py: Python<'_>, name: &str) -> PyResult<Vec<&'static str>> {
        let input = self.planned.input(name).or_raise(py)?;
        Ok([input.dtype()].iter().chain(input.item_types()).map(|dtype| dtype.name()).collect())
    }

    fn clone(&self, py: Python<'_>) -> PyResult<Self> {
        self.planned.like(opweave::Predictor::clone(&self.planned)).or_raise(py).map(Self::new)
    }

    /// Unless the values `are_prepared`, it does nothing and returns `None` if one needs to be.
    fn run<'py>(
        &self,
        given: &Bound<'py, PyDict>,
        are_prepared: bool,
        timeout: Option<f64>,
        priority: &str,
        is_main_thread: bool,
    ) -> PyResult<Option<Bound<'py, PyDict>>> {
        let (py, mut loans) = (given.py(), Vec::new());
        let options = options(timeout, priority).or_raise(py)?;
        let outcome = self.import_all(given, are_prepared, &mut loans)?.map(|inputs| {
            match is_main_thread && !kernel::is_in_operator() {
                true => self.run_interruptibly(py, inputs, &options),
                false => self.run_here(py, inputs, &options),
            }
        });
        loans.into_iter().for_each(|loan| loan.end(py));
        outcome.map(|outputs| export_outputs(py, outputs?)).transpose()
    }

    /// On a clone. The values must be prepared.
    fn run_job(
        &self,
        arguments: job::Arguments,
        given: &Bound<'_, PyDict>,
    ) -> PyResult<(u64, u64, u64)> {
        let (py, inputs) = (given.py(), self.import_all(given, true, &mut Vec::new())?);
        let inputs = py.detach(|| self.convert(inputs.unwrap_or_default())).or_raise(py)?;
        job::run(
            py,
            opweave::Predictor::clone(&self.planned),
            arguments,
            inputs.into_iter().collect(),
        )
    }

    /// The values must be prepared.
    fn start(
        &self,
        given: &Bound<'_, PyDict>,
        timeout: Option<f64>,
        priority: &str,
    ) -> PyResult<PendingRun> {
        let (py, options) = (given.py(), options(timeout, priority).or_raise(given.py())?);
        let inputs = self.import_all(given, true, &mut Vec::new())?.unwrap_or_default();
        let start = || self.convert(inputs).map(|inputs| self.planned.run_async(inputs, &options));
        py.detach(start).or_raise(py).map(PendingRun::from)
    }
}

pub(crate) fn export_outputs(py: Python<'_>, tensors: Tensors) -> PyResult<Bound<'_, PyDict>> {
    let (outputs, arrays) = (PyDict::new(py), Arrays::get(py)?);
    for (name, tensor) in tensors {
        outputs.set_item(&*name, arrays.output(value::export(py, tensor)?)?)?;
    }
    Ok(outputs)
}

impl Predictor {
    pub(crate) fn new(planned: Planned) -> Self {
        // A batched run waits for others.
        let never_waits = matches!(&planned, Planned::Plain(it) if it.never_waits());
        let process = process::id();
        Self { planned: ManuallyDrop::new(planned), process, never_waits, quick_below: 0.into() }
    }

    /// `None` if a value needs to be prepared.
    fn import_all(
        &self,
        given: &Bound<'_, PyDict>,
        are_prepared: bool,
        loans: &mut Vec<Arc<Loan>>,
    ) -> PyResult<Option<Inputs>> {
        let (arrays, mut inputs) = (Arrays::get(given.py())?, Inputs::new());
        // Listed first, since a garbage collection could run code that changes the dict.
        for (name, value) in given.iter().collect::<Vec<_>>() {
            let name: String = name.extract()?;
            let tensor = match are_prepared {
                true => Some(self.import(&name, value, loans)?),
                false => self.import_plain(arrays, &name, &value, loans),
            };
            let Some(tensor) = tensor else { return Ok(None) };
            inputs.push((name, tensor));
        }
        Ok(Some(inputs))
    }

    fn import(
        &self,
        name: &str,
        value: Bound<'_, PyAny>,
        loans: &mut Vec<Arc<Loan>>,
    ) -> PyResult<Tensor> {
        let py = value.py();
        let blame = |error: opweave::Error| {
            opweave::Error::new(error.kind(), format_args!("input `{name}`: {error}"))
        };
        let mut import = |value| value::import(&value, loans)?.map_err(blame).or_raise(py);
        match value.cast::<PyList>() {
            Ok(items) => {
                let items = items.iter().map(import).collect::<PyResult<_>>()?;
                self.planned.input(name).and_then(|it| it.convert_items(items)).or_raise(py)
            }
            Err(_) => import(value),
        }
    }

    /// The tensor of a value that is an array which needs no preparation.
    fn import_plain(
        &self,
        arrays: &Arrays,
        name: &str,
        given: &Bound<'_, PyAny>,
        loans: &mut Vec<Arc<Loan>>,
    ) -> Option<Tensor> {
        let capsule = arrays.plain_capsule(given, self.planned.input(name).ok()?.dtype())?;
        value::import(&capsule, loans).ok()?.ok()
    }

    fn run_here(&self, py: Python<'_>, inputs: Inputs, options: &RunOptions) -> PyResult<Tensors> {
        let run = || self.planned.run_with(self.convert(inputs)?, options);
        if kernel::is_in_isolated_operator() {
            // This thread belongs to the worker's scheduler, which is not the predictor's.
            return wait::on_other_thread(py, run)?.or_raise(py);
        }
        py.detach(run).or_raise(py)
    }

    fn run_interruptibly(
        &self,
        py: Python<'_>,
        inputs: Inputs,
        options: &RunOptions,
    ) -> PyResult<Tensors> {
        let (bytes, start) = (inputs.iter().map(|(_, tensor)| size(tensor)).sum(), Instant::now());
        let outcome = if bytes < self.quick_below.load(Relaxed) {
            self.run_here(py, inputs, options)
        } else {
            let run = async { self.planned.run_async(self.convert(inputs)?, options).await };
            wait::for_future(py, run)?.or_raise(py)
        };
        if start.elapsed() > QUICK {
            self.quick_below.fetch_min(bytes, Relaxed);
        } else if self.never_waits && outcome.is_ok() {
            self.quick_below.fetch_max(bytes + 1, Relaxed);
        }
        outcome
    }

    fn convert(&self, inputs: Inputs) -> opweave::Result<Inputs> {
        let convert = |(name, tensor): (String, Tensor)| {
            self.planned.input(&name)?.convert(tensor).map(|tensor| (name, tensor))
        };
        inputs.into_iter().map(convert).collect()
    }
}

impl Drop for Predictor {
    /// In a forked child it is kept, since its operators' threads and connections are the parent's.
    fn drop(&mut self) {
        if self.process == process::id() {
            // SAFETY: nothing uses it after this.
            let planned = unsafe { ManuallyDrop::take(&mut self.planned) };
            // A plugin may take long to free its kernels.
            Python::try_attach(|py| py.detach(|| drop(planned)));
        }
    }
}

fn describe(info: &ValueInfo) -> Description {
    let size = |dim: &Dim| match dim {
        Dim::Fixed(size) => Some(Size::Fixed(*size)),
        Dim::Named(name) => Some(Size::Named(name.clone())),
        _ => None,
    };
    let may_be_none = info.is_optional || info.dtype == Some(DType::None);
    let types = info.dtype.iter().chain(&info.item_types).filter(|&&dtype| dtype != DType::None);
    let types = may_be_none.then_some("optional").into_iter().chain(types.map(|it| it.name()));
    let shape = info.shape.as_ref().filter(|_| !info.dtype.is_some_and(DType::is_container));
    (info.name.clone(), types.collect(), shape.map(|shape| shape.iter().map(size).collect()))
}

fn options(timeout: Option<f64>, priority: &str) -> opweave::Result<RunOptions> {
    if timeout.is_some_and(f64::is_nan) {
        return Err(invalid("the timeout must be a number of seconds, not nan"));
    }
    let mut options = RunOptions::default();
    // One that is too long to represent never ends.
    let timeout = timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok());
    options.deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    options.priority = match priority {
        "low" => Priority::Low,
        "normal" => Priority::Normal,
        "high" => Priority::High,
        _ => Err(invalid(format!("the priority must be low, normal or high, not {priority:?}")))?,
    };
    Ok(options)
}

fn size(tensor: &Tensor) -> usize {
    let text = match tensor.dtype() {
        DType::String => tensor.strings().into_iter().flatten().map(<[u8]>::len).sum(),
        DType::Sequence => return tensor.items().iter().flatten().map(size).sum(),
        DType::Map => {
            return tensor.entries().map_or(0, |(keys, values)| size(&keys) + size(&values));
        }
        _ => 0,
    };
    tensor.len() * tensor.dtype().size() + text
}
