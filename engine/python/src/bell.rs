//! How any thread gets an event loop's attention, without the GIL and without waiting.

use std::io::{Read, Write};
use std::mem;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;

use crate::kernel::Job;

#[derive(IntoPyObject)]
pub(crate) enum Event {
    /// The run with this number may have ended, or the job with it is cancelled.
    #[pyo3(transparent)]
    Number(u64),
    #[pyo3(transparent)]
    Start(Job),
}

/// Its descriptor is readable while events wait.
#[derive(Clone)]
#[pyclass(frozen, from_py_object, module = "opweave._opweave")]
pub(crate) struct Bell(Arc<Shared>);

struct Shared {
    events: Mutex<Vec<Event>>,
    /// Holds one byte if there are events.
    ends: (UnixStream, UnixStream),
}

#[pymethods]
impl Bell {
    #[new]
    fn new() -> PyResult<Self> {
        Ok(Self(Arc::new(Shared { events: Mutex::default(), ends: UnixStream::pair()? })))
    }

    fn fileno(&self) -> RawFd {
        self.0.ends.0.as_raw_fd()
    }

    fn take(&self) -> PyResult<Vec<Event>> {
        let mut events = self.events();
        if !events.is_empty() {
            (&self.0.ends.0).read_exact(&mut [0])?;
        }
        Ok(mem::take(&mut events))
    }
}

impl Bell {
    pub(crate) fn ring(&self, event: Event) {
        let mut events = self.events();
        if events.is_empty() {
            _ = (&self.0.ends.1).write_all(&[0]); // the socket is empty, and both ends are open
        }
        events.push(event);
    }

    fn events(&self) -> MutexGuard<'_, Vec<Event>> {
        self.0.events.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
