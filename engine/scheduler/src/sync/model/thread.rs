//! Threads that park on a condition variable. The checkers' own parks will not do: shuttle's end
//! spuriously, and neither's can time out.

use std::cell::RefCell;
use std::sync::{Arc, PoisonError, Weak};
use std::time::Duration;

use super::checker::sync::Condvar;
use super::{Mutex, checker, clock};

/// A timed park up to this long is a nap, which always ends by itself.
const LONGEST_NAP: Duration = Duration::from_millis(1);
const STACK_SIZE: usize = 64 << 10;

/// One run of a scenario.
#[derive(Default)]
struct Execution {
    threads: Vec<Weak<Parker>>,
    running: usize,
    epilogue: Option<Box<dyn FnOnce()>>,
}

std::thread_local! {
    static EXECUTION: RefCell<Execution> = RefCell::default();
}

super::thread_local! {
    static CURRENT: RefCell<Option<Thread>> = const { RefCell::new(None) };
}

pub(crate) type ThreadId = usize;

struct Parker {
    id: ThreadId,
    name: String,
    token: Mutex<bool>,
    changed: Condvar,
}

#[derive(Clone)]
pub(crate) struct Thread(Arc<Parker>);

impl Thread {
    pub(crate) fn id(&self) -> ThreadId {
        self.0.id
    }

    pub(crate) fn name(&self) -> Option<&str> {
        Some(&self.0.name)
    }

    pub(crate) fn unpark(&self) {
        *self.0.token.lock() = true;
        self.0.changed.notify_one();
    }
}

pub(crate) struct JoinHandle<T>(checker::thread::JoinHandle<T>, Thread);

impl<T> JoinHandle<T> {
    pub(crate) fn thread(&self) -> &Thread {
        &self.1
    }

    pub(crate) fn join(self) -> std::thread::Result<T> {
        self.0.join()
    }
}

/// Starts an execution. `main` gets a thread like any other, since loom's first has a tiny stack.
pub(crate) fn begin(main: impl FnOnce() + Send + 'static) {
    EXECUTION.take();
    clock::reset();
    spawn("main", main);
}

/// Runs `epilogue` when every thread of this execution has finished.
pub(crate) fn at_end(epilogue: impl FnOnce() + 'static) {
    EXECUTION.with_borrow_mut(|execution| execution.epilogue = Some(Box::new(epilogue)));
}

pub(crate) fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> JoinHandle<T> {
    let (token, changed) = Default::default();
    let thread = EXECUTION.with_borrow_mut(|execution| {
        let id = execution.threads.len();
        let parker = Arc::new(Parker { id, name: name.into(), token, changed });
        execution.threads.push(Arc::downgrade(&parker));
        execution.running += 1;
        Thread(parker)
    });
    let this = thread.clone();
    let run = move || {
        CURRENT.set(Some(this));
        let result = work();
        let epilogue = EXECUTION.with_borrow_mut(|execution| {
            execution.running -= 1;
            execution.epilogue.take_if(|_| execution.running == 0)
        });
        epilogue.into_iter().for_each(|epilogue| epilogue());
        result
    };
    let builder = checker::thread::Builder::new().name(name.into()).stack_size(STACK_SIZE);
    JoinHandle(builder.spawn(run).expect("a checker refuses no thread"), thread)
}

pub(crate) fn current() -> Thread {
    CURRENT.with_borrow(Clone::clone).expect("every thread comes from `spawn`")
}

pub(crate) fn park() {
    park_unless(|| false);
}

pub(crate) fn park_timeout(time: Duration) {
    if time <= LONGEST_NAP {
        checker::thread::yield_now();
    }
    park_unless(|| time <= LONGEST_NAP || clock::has_passed(time));
}

fn park_unless(is_due: impl Fn() -> bool) {
    let Thread(parker) = current();
    let mut token = parker.token.lock();
    while !std::mem::take(&mut *token) && !is_due() {
        token = parker.changed.wait(token).unwrap_or_else(PoisonError::into_inner);
    }
}

/// Makes every parked thread look at the clock. Those that are not due stay parked.
pub(super) fn recheck_timeouts() {
    let threads = EXECUTION.with_borrow(|execution| execution.threads.clone());
    for parker in threads.iter().filter_map(Weak::upgrade) {
        drop(parker.token.lock());
        parker.changed.notify_one();
    }
}
