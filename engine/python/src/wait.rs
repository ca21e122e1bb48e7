//! Waits that a signal handler can end by raising an exception, as that of Ctrl-C does.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};
use std::{hint, panic};

use pyo3::prelude::*;

/// How often a wait takes the GIL to run signal handlers.
const SLICE: Duration = Duration::from_millis(50);
/// How long a wait spins before it sleeps: about what sleeping and being woken would cost.
const PATIENCE: Duration = Duration::from_micros(20);

/// Drives a future on this thread, and drops it if interrupted.
pub(crate) fn for_future<T: Send>(
    py: Python<'_>,
    future: impl Future<Output = T> + Send,
) -> PyResult<T> {
    let sleeper = Arc::new(Sleeper { thread: thread::current(), is_woken: AtomicBool::new(true) });
    let (waker, mut future) = (Waker::from(sleeper.clone()), pin!(future));
    in_slices(py, || {
        while sleeper.is_woken_within(SLICE) {
            if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
                return Some(value);
            }
        }
        None
    })
}

/// Runs a job on a thread of its own, which is left to end by itself if interrupted.
pub(crate) fn for_job<T: Send + 'static>(
    py: Python<'_>,
    job: impl FnOnce() -> T + Send + 'static,
) -> PyResult<T> {
    for_job_to_stop(py, job, None::<fn()>)
}

/// With `stop`, an interruption calls that and goes on waiting, until a second one.
pub(crate) fn for_job_to_stop<T: Send + 'static>(
    py: Python<'_>,
    job: impl FnOnce() -> T + Send + 'static,
    stop: Option<impl FnOnce()>,
) -> PyResult<T> {
    let (alive, end) = mpsc::channel::<()>();
    let builder = thread::Builder::new().name("opweave-load".into()).stack_size(8 << 20);
    let thread = builder.spawn(move || (job(), drop(alive)).0)?;
    let mut has_ended =
        move || (end.recv_timeout(SLICE) != Err(RecvTimeoutError::Timeout)).then_some(());
    if let Err(interruption) = in_slices(py, &mut has_ended) {
        if let Some(stop) = stop {
            stop();
            in_slices(py, has_ended)?;
        }
        return Err(interruption);
    }
    Ok(py.detach(|| thread.join()).unwrap_or_else(|payload| panic::resume_unwind(payload)))
}

/// Runs a job on a thread of its own, and waits for it whatever happens.
pub(crate) fn on_other_thread<T: Send>(
    py: Python<'_>,
    job: impl FnOnce() -> T + Send,
) -> PyResult<T> {
    py.detach(|| {
        thread::scope(|scope| {
            let thread = thread::Builder::new().stack_size(8 << 20).spawn_scoped(scope, job)?;
            Ok(thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload)))
        })
    })
}

fn in_slices<T: Send>(py: Python<'_>, mut slice: impl FnMut() -> Option<T> + Send) -> PyResult<T> {
    loop {
        match py.detach(&mut slice) {
            Some(value) => return Ok(value),
            None => py.check_signals()?,
        }
    }
}

struct Sleeper {
    thread: Thread,
    is_woken: AtomicBool,
}

impl Sleeper {
    fn is_woken_within(&self, limit: Duration) -> bool {
        let start = Instant::now();
        while !self.is_woken.swap(false, Ordering::AcqRel) {
            match start.elapsed() {
                waited if waited < PATIENCE => hint::spin_loop(),
                waited if waited < limit => thread::park_timeout(limit - waited),
                _ => return false,
            }
        }
        true
    }
}

impl Wake for Sleeper {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Ordering::Release);
        self.thread.unpark();
    }
}
