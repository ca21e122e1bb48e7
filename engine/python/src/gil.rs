//! Running Python code on the engine's threads, while the interpreter may exit at any moment.
//!
//! A thread that asks for the GIL once the interpreter has gone would crash, so a gate closes before
//! that. One that is inside by then stops for good when it next needs the GIL.

use std::mem::{self, ManuallyDrop};
use std::ops::Deref;
use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{ptr, thread};

use opweave::ErrorKind;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::queue;

/// How many threads have passed the gate and do not have the GIL yet, and whether it is closed.
static GATE: AtomicUsize = AtomicUsize::new(0);
const CLOSED: usize = 1 << (usize::BITS - 1);

unsafe extern "C-unwind" {
    #[link_name = "PyObject_CallObject"]
    fn call_object(callable: *mut ffi::PyObject, args: *mut ffi::PyObject) -> *mut ffi::PyObject;
    #[link_name = "Py_DecRef"]
    fn release_object(object: *mut ffi::PyObject);
}

unsafe extern "C" {
    fn pthread_atfork(
        before: Option<extern "C" fn()>,
        in_parent: Option<extern "C" fn()>,
        in_child: Option<extern "C" fn()>,
    ) -> i32;
}

thread_local! {
    static ANCHOR: Option<Anchor> = Anchor::new();
}

/// A thread's leave to ask for the GIL.
struct Pass;

impl Pass {
    fn get() -> Option<Self> {
        extern "C" fn forget_other_threads() {
            GATE.fetch_and(CLOSED, SeqCst);
        }
        static AT_FORK: Once = Once::new();
        // SAFETY: the handler only changes an atomic, and this module is never unloaded.
        AT_FORK.call_once(|| _ = unsafe { pthread_atfork(None, None, Some(forget_other_threads)) });
        let (before, pass) = (GATE.fetch_add(1, SeqCst), Self);
        (before & CLOSED == 0).then_some(pass)
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        GATE.fetch_sub(1, SeqCst);
    }
}

/// Closes the gate, as the interpreter exits.
#[pyfunction]
pub(crate) fn refuse_calls(py: Python<'_>) {
    GATE.fetch_or(CLOSED, SeqCst);
    py.detach(|| {
        while GATE.load(SeqCst) != CLOSED {
            thread::yield_now();
        }
    });
}

/// Python's state for a thread of the engine. Making it anew would be most of a small call's time,
/// and would empty every `threading.local`.
struct Anchor(*mut ffi::PyThreadState, ffi::PyGILState_STATE);

impl Anchor {
    /// The caller has a pass. A thread of Python's own needs no anchor.
    fn new() -> Option<Self> {
        // SAFETY: the pass keeps the interpreter alive, and a thread without a state has no GIL.
        unsafe {
            ffi::PyGILState_GetThisThreadState().is_null().then(|| {
                let token = ffi::PyGILState_Ensure();
                Self(ffi::PyEval_SaveThread(), token)
            })
        }
    }
}

impl Drop for Anchor {
    fn drop(&mut self) {
        if let Some(_pass) = Pass::get() {
            // SAFETY: this undoes `new` on the same thread, while the pass keeps the interpreter.
            unsafe {
                ffi::PyEval_RestoreThread(self.0);
                ffi::PyGILState_Release(self.1);
            }
        }
    }
}

/// Runs `work` with the GIL, on any thread.
pub(crate) fn enter<T>(work: impl FnOnce(Python<'_>) -> opweave::Result<T>) -> opweave::Result<T> {
    let exiting = || opweave::Error::new(ErrorKind::Cancelled, "the interpreter is exiting");
    let pass = Pass::get().ok_or_else(exiting)?;
    _ = ANCHOR.try_with(|_| ());
    let inside = |py: Python<'_>| {
        drop(pass);
        work(py)
    };
    Python::try_attach(inside).unwrap_or_else(|| Err(exiting()))
}

/// Calls Python code.
pub(crate) fn call<'py>(
    callable: &Bound<'py, PyAny>,
    args: impl IntoPyObject<'py, Output = Bound<'py, PyTuple>, Error: Into<PyErr>>,
) -> PyResult<Bound<'py, PyAny>> {
    let args = args.into_pyobject(callable.py()).map_err(Into::into)?;
    // SAFETY: the thread has the GIL, and the arguments are a tuple.
    let result = or_stop(|| unsafe { call_object(callable.as_ptr(), args.as_ptr()) });
    // SAFETY: it is a new reference, or null with an exception set.
    unsafe { Bound::from_owned_ptr_or_err(callable.py(), result) }
}

/// Drops an object of the user's, whose destructor may run Python code.
pub(crate) fn release(object: Bound<'_, PyAny>) {
    let object = object.into_ptr();
    // SAFETY: the thread has the GIL, and owns this reference.
    or_stop(|| unsafe { release_object(object) });
}

/// If the interpreter tries to end the thread during `work`, it sleeps for good instead.
fn or_stop<T>(work: impl FnOnce() -> T) -> T {
    struct Stop;

    impl Drop for Stop {
        fn drop(&mut self) {
            loop {
                thread::park();
            }
        }
    }

    let (if_unwinding, result) = (Stop, work());
    mem::forget(if_unwinding);
    result
}

/// An object that any thread may drop, without waiting for the GIL.
pub(crate) struct Held(ManuallyDrop<Py<PyAny>>);

impl From<Bound<'_, PyAny>> for Held {
    fn from(object: Bound<'_, PyAny>) -> Self {
        Self(ManuallyDrop::new(object.unbind()))
    }
}

impl Deref for Held {
    type Target = Py<PyAny>;

    fn deref(&self) -> &Py<PyAny> {
        &self.0
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        // SAFETY: nothing uses it after this.
        queue::release(unsafe { ptr::read(&*self.0) });
    }
}
