//! A thread that waits for one stream's downloads, so that no thread of a pool has to.
//!
//! The driver's own callbacks would not do: they never run after a fault, and may not call it.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;

use super::context::Context;

type Job = Box<dyn FnOnce() + Send>;

/// The thread starts with the first job.
#[derive(Default)]
pub(super) struct Completion(Mutex<Option<(Sender<Job>, JoinHandle<()>)>>);

impl Completion {
    /// Runs a job after the earlier ones, or here and now if the system refuses the thread. The
    /// context, which is the same for all jobs, is then current.
    pub(super) fn run(&self, context: &Arc<Context>, job: Job) {
        let mut running = self.0.lock();
        if running.is_none() {
            let (jobs, queue) = mpsc::channel::<Job>();
            let context = context.clone();
            let serve = move || {
                let _entered = context.enter_to_clean_up();
                queue.into_iter().for_each(|job| _ = panic::catch_unwind(AssertUnwindSafe(job)));
            };
            let thread = thread::Builder::new().name("opweave-cuda".into()).spawn(serve);
            *running = thread.ok().map(|thread| (jobs, thread));
        }
        let refused = match &*running {
            Some((jobs, _)) => jobs.send(job).err().map(|refusal| refusal.0),
            None => Some(job),
        };
        drop(running);
        if let Some(job) = refused {
            let _entered = context.enter_to_clean_up();
            job();
        }
    }
}

impl Drop for Completion {
    fn drop(&mut self) {
        let Some((jobs, thread)) = self.0.get_mut().take() else { return };
        drop(jobs);
        if thread.thread().id() != thread::current().id() {
            _ = thread.join();
        }
    }
}
