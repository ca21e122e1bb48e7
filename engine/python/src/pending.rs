//! A run that an event loop waits for.

use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, Wake, Waker};

use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::bell::{Bell, Event};
use crate::error::OrRaise;
use crate::predictor::export_outputs;

pub(crate) type Pending = Pin<Box<dyn Future<Output = opweave::Result<opweave::Tensors>> + Send>>;

#[pyclass(frozen, module = "opweave._opweave")]
pub(crate) struct PendingRun(Mutex<Option<Pending>>);

#[pymethods]
impl PendingRun {
    /// Its outputs, or `None`, in which case `number` will come from the bell.
    fn poll<'py>(
        &self,
        py: Python<'py>,
        bell: Bell,
        number: u64,
    ) -> PyResult<Option<Bound<'py, PyDict>>> {
        let waker = Waker::from(Arc::new(Ringer(bell, number)));
        let polled = py.detach(|| {
            let mut run = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            run.as_mut().map(|run| run.as_mut().poll(&mut Context::from_waker(&waker)))
        });
        match polled {
            Some(Poll::Ready(outcome)) => export_outputs(py, outcome.or_raise(py)?).map(Some),
            _ => Ok(None),
        }
    }

    /// Cancels the run, unless it has ended.
    fn close(&self, py: Python<'_>) {
        py.detach(|| drop(self.0.lock().unwrap_or_else(PoisonError::into_inner).take()));
    }
}

impl From<Pending> for PendingRun {
    fn from(run: Pending) -> Self {
        Self(Mutex::new(Some(run)))
    }
}

struct Ringer(Bell, u64);

impl Wake for Ringer {
    fn wake(self: Arc<Self>) {
        self.0.ring(Event::Number(self.1));
    }
}
