//! Calling operators that are written in Python.
//!
//! An ordinary one runs on a thread of the custom-op pool, with the GIL. An `async` one becomes a
//! [`Job`] for the package's event loop.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use opweave::opweave_plugin::{self as sdk, Completion, Sharing, StatefulKernel};
use opweave::{Attr, DType, Tensor, hosted};
use pyo3::exceptions::{PyStopAsyncIteration, PyStopIteration};
use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use pyo3::types::{PyCapsule, PyTuple};

use crate::arrays::Arrays;
use crate::bell::{Bell, Event};
use crate::error::{self, OrRaise};
use crate::gil::{self, Held};
use crate::{attr, value};

type Object<'py> = Bound<'py, PyAny>;

thread_local! {
    /// The innermost ordinary call on this thread.
    static CURRENT: Cell<Option<NonNull<hosted::Call<'static>>>> = const { Cell::new(None) };
}

/// Runs `work` on the call that this thread is in, if there is one.
pub(crate) fn with_current<T>(work: impl FnOnce(Option<hosted::Call<'_>>) -> T) -> T {
    // SAFETY: it is set only while `Kernel::run_here` is further up this thread's stack.
    work(CURRENT.get().map(|call| unsafe { call.read() }))
}

#[pyfunction]
pub(crate) fn is_in_operator() -> bool {
    CURRENT.get().is_some()
}

/// In a forked child: the call that the thread was in belongs to the parent.
#[pyfunction]
pub(crate) fn leave_operator() {
    CURRENT.set(None);
    opweave::scheduler::Scheduler::leave_body();
}

/// Whether this thread runs a call that a worker has from its host.
#[pyfunction]
pub(crate) fn is_in_isolated_operator() -> bool {
    with_current(|call| call.is_some_and(hosted::Call::is_isolated))
}

/// Whether the run that called this operator has been cancelled, or has missed its deadline.
///
/// It is false outside an operator. An `async` one is told by `CancelledError` instead.
#[pyfunction]
pub(crate) fn is_cancelled(py: Python<'_>) -> bool {
    py.detach(|| with_current(|call| call.is_some_and(hosted::Call::is_cancelled)))
}

/// What all nodes of an operator share.
pub(crate) struct Function {
    pub(crate) definition: Held,
    pub(crate) returns_tuple: bool,
    pub(crate) bell: Option<Bell>,
}

/// A function with a node's attributes, or an instance of a class. The first call makes it, so that
/// planning needs no GIL.
#[derive(Default)]
pub(crate) struct Callable {
    made: OnceLock<Held>,
    making: Mutex<()>,
}

#[derive(Clone)]
pub(crate) struct Kernel {
    function: Arc<Function>,
    attrs: Arc<BTreeMap<String, Attr>>,
    /// For an operator without state.
    shared: Arc<Callable>,
}

impl Kernel {
    pub(crate) fn new(function: Arc<Function>, node: &sdk::Node<'_>) -> Self {
        // SAFETY: this module adds operators only to its own engines.
        Self { function, attrs: Arc::new(unsafe { hosted::attrs(node) }), shared: Arc::default() }
    }

    fn run_with(&self, callable: &Arc<Callable>, raw: &sdk::Call<'_>) -> sdk::Result<()> {
        // SAFETY: as in `new`.
        let call = unsafe { hosted::Call::of(raw) };
        let inputs = call.inputs().collect::<opweave::Result<_>>()?;
        let Some(bell) = &self.function.bell else {
            call.finish(self.run_here(callable, call, inputs));
            return Ok(());
        };
        static JOBS: AtomicU64 = AtomicU64::new(0);
        let (number, canceller) = (JOBS.fetch_add(1, Relaxed), bell.clone());
        let (kernel, callable) = (self.clone(), callable.clone());
        let (inputs, completion) = (Mutex::new(inputs), Mutex::new(Some(raw.finish_later()?)));
        // In this order, the loop has the job before it hears of its cancellation.
        let job =
            Job { number, kernel, callable, inputs, completion, num_outputs: call.num_outputs() };
        bell.ring(Event::Start(job));
        raw.on_cancel(move || canceller.ring(Event::Number(number)));
        Ok(())
    }

    fn run_here(
        &self,
        callable: &Callable,
        call: hosted::Call<'_>,
        inputs: Vec<Option<Tensor>>,
    ) -> opweave::Result<Vec<Tensor>> {
        struct Restore(Option<NonNull<hosted::Call<'static>>>);

        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(self.0);
            }
        }

        let _outer = Restore(CURRENT.replace(Some(NonNull::from(&call).cast())));
        gil::enter(|py| {
            let returned =
                self.invoke(py, callable, inputs).map_err(|raised| failure(py, raised))?;
            let copy = |outputs: Vec<_>| {
                let copy = |output| value::with_tensor(output, |tensor| call.copy(tensor));
                let copies = outputs.iter().map(copy).collect();
                outputs.into_iter().for_each(gil::release);
                copies
            };
            let outputs = self.outputs(&returned, call.num_outputs()).and_then(copy);
            gil::release(returned);
            outputs.map_err(|raised| failure(py, raised))
        })
    }

    fn invoke<'py>(
        &self,
        py: Python<'py>,
        callable: &Callable,
        inputs: Vec<Option<Tensor>>,
    ) -> PyResult<Object<'py>> {
        let (definition, arrays) = (self.function.definition.bind(py), Arrays::get(py)?);
        let callable = match callable.made.get() {
            Some(made) => made,
            None => {
                let _turn = callable.making.lock_py_attached(py);
                if callable.made.get().is_none() {
                    let attrs = attr::export_all(py, &self.attrs)?;
                    _ = callable
                        .made
                        .set(gil::call(&definition.getattr("bind")?, (attrs,))?.into());
                }
                callable.made.wait()
            }
        };
        let argument = |input: Option<Tensor>| {
            let Some(input) = input else { return Ok(py.None().into_bound(py)) };
            // While a second handle lives, it is given out as read-only.
            match value::export(py, input.clone())? {
                capsule if capsule.is_instance_of::<PyCapsule>() => arrays.output(capsule),
                other => gil::call(&definition.getattr("to_argument")?, (other,)),
            }
        };
        let arguments = inputs.into_iter().map(argument).collect::<PyResult<Vec<_>>>()?;
        gil::call(callable.bind(py), PyTuple::new(py, arguments)?)
    }

    /// What it has returned, as `count` [values](crate::value).
    fn outputs<'py>(&self, returned: &Object<'py>, count: usize) -> PyResult<Vec<Object<'py>>> {
        let (py, Function { definition, returns_tuple, .. }) = (returned.py(), &*self.function);
        let arrays = Arrays::get(py)?;
        let plain =
            |array: Object<'py>| arrays.plain_capsule(&array, DType::F32).filter(value::is_real);
        let capsules = match returned.cast_exact::<PyTuple>() {
            Ok(tuple) if *returns_tuple => tuple.iter().map(plain).collect(),
            Err(_) if !returns_tuple => plain(returned.clone()).map(|capsule| vec![capsule]),
            _ => None,
        };
        match capsules.filter(|capsules| capsules.len() == count) {
            Some(capsules) => Ok(capsules),
            None => {
                gil::call(&definition.bind(py).getattr("to_values")?, (returned, count))?.extract()
            }
        }
    }
}

fn failure(py: Python<'_>, raised: PyErr) -> opweave::Error {
    match raised.is_instance_of::<PyStopIteration>(py)
        || raised.is_instance_of::<PyStopAsyncIteration>(py)
    {
        true => {
            gil::release(raised.into_value(py).into_bound(py).into_any());
            hosted::end_of_data()
        }
        false => error::from_exception(py, raised),
    }
}

impl sdk::Kernel for Kernel {
    fn run(&self, call: &sdk::Call<'_>) -> sdk::Result<()> {
        self.run_with(&self.shared, call)
    }
}

pub(crate) struct Stateful<const IS_ORDERED: bool>(pub(crate) Kernel);

impl<const IS_ORDERED: bool> StatefulKernel for Stateful<IS_ORDERED> {
    type State = Arc<Callable>;
    const SHARING: Sharing = if IS_ORDERED { Sharing::Ordered } else { Sharing::Pooled };

    fn new_state(&self) -> sdk::Result<Self::State> {
        Ok(Arc::default())
    }

    fn run(&self, state: &mut Self::State, call: &sdk::Call<'_>) -> sdk::Result<()> {
        self.0.run_with(state, call)
    }
}

/// A call of an `async` operator.
#[pyclass(frozen, module = "opweave._opweave")]
pub(crate) struct Job {
    #[pyo3(get)]
    number: u64,
    kernel: Kernel,
    callable: Arc<Callable>,
    num_outputs: usize,
    inputs: Mutex<Vec<Option<Tensor>>>,
    completion: Mutex<Option<Completion>>,
}

#[pymethods]
impl Job {
    /// Returns the coroutine.
    fn start<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        self.kernel.invoke(py, &self.callable, take(&self.inputs))
    }

    /// If this raises an exception, the job has not ended.
    fn finish(&self, returned: &Object<'_>) -> PyResult<()> {
        let (py, outputs) = (returned.py(), self.kernel.outputs(returned, self.num_outputs)?);
        let mut loans = Vec::new();
        let tensors = outputs.iter().map(|output| value::import(output, &mut loans)?.or_raise(py));
        self.end(py, Ok(tensors.collect::<PyResult<_>>()?));
        loans.into_iter().for_each(|loan| loan.end(py));
        Ok(())
    }

    fn fail(&self, exception: Object<'_>) {
        let py = exception.py();
        self.end(py, Err(failure(py, PyErr::from_value(exception))));
    }
}

impl Job {
    fn end(&self, py: Python<'_>, outputs: opweave::Result<Vec<Tensor>>) {
        let Some(completion) = take(&self.completion) else { return };
        py.detach(|| {
            completion.finish(|raw| {
                // SAFETY: as in `Kernel::new`.
                let call = unsafe { hosted::Call::of(raw) };
                call.finish(outputs.and_then(|it| it.iter().map(|it| call.copy(it)).collect()));
                Ok(())
            });
        });
    }
}

pub(crate) fn take<T: Default>(value: &Mutex<T>) -> T {
    std::mem::take(&mut value.lock().unwrap_or_else(PoisonError::into_inner))
}
