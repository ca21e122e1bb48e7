//! The thread that waits for runs and calls their callbacks. It starts with the first of them.
//!
//! The thread that ends a run will not do. It may be inside an operator, which can poll no future,
//! and a callback that blocks or frees the engine there would stall or deadlock a pool.

use std::collections::HashMap;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use runtime::scheduler::{Error, ErrorKind, Result, Scheduler};
use runtime::{PendingRun, Tensors};

use crate::boundary::catch;

type Deliver = Box<dyn FnOnce(Result<Tensors>) + Send>;

#[derive(Default)]
pub(crate) struct CallbackThread {
    thread: Mutex<Option<(CallbackQueue, JoinHandle<()>)>>,
    is_abandoned: AtomicBool,
}

/// Where the thread is given runs.
#[derive(Clone)]
pub(crate) struct CallbackQueue(Sender<Message>);

enum Message {
    Watch(PendingRun, Deliver),
    Poll(u64),
    /// Exit once every result is delivered.
    Close,
}

impl CallbackQueue {
    /// Has `deliver` called with the run's result.
    pub(crate) fn watch(&self, run: PendingRun, deliver: Deliver) {
        self.send(Message::Watch(run, deliver));
    }

    /// Once the thread has exited, only stale wake-ups come.
    fn send(&self, message: Message) {
        _ = self.0.send(message);
    }
}

impl CallbackThread {
    pub(crate) fn queue(&self) -> Result<CallbackQueue> {
        let mut thread = self.thread.lock();
        if let Some((queue, _)) = &*thread {
            return Ok(queue.clone());
        }
        let (sender, messages) = mpsc::channel();
        let (queue, own) = (CallbackQueue(sender.clone()), CallbackQueue(sender));
        // As much stack as a pool's thread, since a callback may run operators.
        let builder = thread::Builder::new().name("opweave-done".into()).stack_size(8 << 20);
        let handle = builder.spawn(move || serve(&own, &messages)).map_err(|error| {
            Error::new(ErrorKind::Unavailable, format!("cannot start a thread: {error}"))
        })?;
        *thread = Some((queue.clone(), handle));
        Ok(queue)
    }

    /// Says that runs may never end, so that closing does not wait for them.
    pub(crate) fn abandon(&self) {
        self.is_abandoned.store(true, Relaxed);
    }

    /// Lets the thread finish, and waits for that wherever waiting is safe.
    pub(crate) fn close(&mut self, scheduler: &Scheduler) {
        let Some((queue, handle)) = self.thread.get_mut().take() else { return };
        if scheduler.is_inherited() {
            // A fork did not copy the thread.
            return std::mem::forget((queue, handle));
        }
        queue.send(Message::Close);
        let is_outside = matches!(scheduler.enclosing_scope(), Ok(None))
            && handle.thread().id() != thread::current().id();
        if is_outside && !self.is_abandoned.load(Relaxed) {
            _ = handle.join();
        }
    }
}

/// Asks the thread to poll one run again.
struct RunWaker(CallbackQueue, u64);

impl Wake for RunWaker {
    fn wake(self: Arc<Self>) {
        self.0.send(Message::Poll(self.1));
    }
}

fn serve(own: &CallbackQueue, messages: &Receiver<Message>) {
    let (mut watched, mut is_closed) = (HashMap::new(), false);
    for (number, message) in (0..).zip(messages) {
        let due = match message {
            Message::Watch(run, deliver) => Some((number, (run, deliver))),
            Message::Poll(key) => watched.remove_entry(&key),
            Message::Close => {
                is_closed = true;
                None
            }
        };
        if let Some((key, (mut run, deliver))) = due {
            let waker = Waker::from(Arc::new(RunWaker(own.clone(), key)));
            let poll = || Ok(Pin::new(&mut run).poll(&mut Context::from_waker(&waker))?);
            match catch(poll) {
                Ok(Poll::Pending) => _ = watched.insert(key, (run, deliver)),
                Ok(Poll::Ready(outputs)) => deliver(Ok(outputs)),
                Err(error) => deliver(Err(error)),
            }
        }
        if is_closed && watched.is_empty() {
            return;
        }
    }
}
