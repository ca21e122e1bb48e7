//! One worker process, as the host sees it.
//!
//! Two threads belong to it. The *keeper* starts it and waits for it to exit, so the system can end
//! the worker with that thread, and so with the host. The *listener* reads its [reports](super::reports).

use std::fs::File;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{io, mem};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};

use super::description::Description;
use super::lanes::Idle;
use super::launch::{Launch, SETUP_TIME};
use super::reports::Awaited;
use super::wire::{self, Order};
use super::{new_id, resident, socket};
use crate::base::config::show_size;
use crate::base::{Error, ErrorKind, Result, Timer, log_safely};

/// How long a worker may take to read an order, and to exit once its socket is closed.
pub(super) const CHORE_TIME: Duration = Duration::from_secs(5);
/// How often a thread looks whether a worker has got somewhere, in the rare waits that have no lane.
pub(super) const POLL: Duration = Duration::from_micros(300);
const MEMORY_PERIOD: Duration = Duration::from_millis(20);

pub(super) struct Process {
    pub(super) id: u64,
    pub(super) launch: Arc<Launch>,
    pub(super) socket: UnixStream,
    sending: Mutex<()>,
    /// While it has not been reaped, so that the number is still its own.
    pid: Mutex<Option<Pid>>,
    pub(super) started: Instant,
    pub(super) has_greeted: AtomicBool,
    /// The plugin's description, until it is taken, or why it was refused.
    pub(super) loaded: OnceLock<Result<Mutex<Option<Description>>>>,
    /// Why it ended, and when.
    end: OnceLock<(Error, Instant)>,
    /// Whether its end counts as a restart: it is no spare, and is not being stopped.
    is_needed: AtomicBool,
    pub(super) has_served: AtomicBool,
    /// Each call in flight holds a clone.
    pub(super) calls: Arc<()>,
    /// So does each that has [chosen](super::helpers) it.
    pub(super) claims: Arc<()>,
    pub(super) idle: Mutex<Idle>,
    pub(super) awaited: Mutex<Awaited>,
    pub(super) timer: Timer,
}

/// Owns a process. Dropping it ends that, and joins its threads.
pub(super) struct Worker {
    pub(super) process: Arc<Process>,
    threads: Vec<JoinHandle<()>>,
}

impl Worker {
    /// Returns without waiting for the plugin to load.
    pub(super) fn start(launch: &Arc<Launch>, is_main: bool) -> Result<Self> {
        let cannot = |error: io::Error| {
            Error::new(
                ErrorKind::Unavailable,
                format_args!("cannot start a worker process: {error}"),
            )
        };
        let ((setup, copy), (ours, theirs)) =
            (launch.setup()?, UnixStream::pair().map_err(cannot)?);
        ours.set_write_timeout(Some(CHORE_TIME)).map_err(cannot)?;
        let process = Arc::new(Process::new(launch, ours, is_main));
        let mut worker = Self { process: process.clone(), threads: vec![] };
        let [keeper, listener] = [(); 2].map(|()| process.clone());
        let named = |name: &str| thread::Builder::new().name(name.into());
        let listen = move || listener.listen(copy);
        worker.threads.push(named("opweave-listen").spawn(listen).map_err(cannot)?);
        let keep = move || keeper.keep(theirs, &Order::Load(setup));
        worker.threads.push(named("opweave-keep").spawn(keep).map_err(cannot)?);
        process.watch_memory();
        Ok(worker)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let process = &self.process;
        if process.launch.is_inherited() {
            return mem::forget((process.clone(), mem::take(&mut self.threads)));
        }
        process.is_needed.store(false, Relaxed);
        process.close_idle_lanes();
        if process.is_loaded() {
            process.order(&Order::Stop, None);
            let since = Instant::now();
            while process.end().is_none() && since.elapsed() < SETUP_TIME {
                thread::sleep(POLL);
            }
        }
        process.kill(Error::new(ErrorKind::Unavailable, "the plugin has been shut down"));
        process.timer.stop(true);
        let others = self.threads.drain(..).filter(|it| it.thread().id() != thread::current().id());
        others.for_each(|thread| drop(thread.join()));
    }
}

impl Process {
    fn new(launch: &Arc<Launch>, socket: UnixStream, is_main: bool) -> Self {
        Self {
            id: new_id(),
            launch: launch.clone(),
            socket,
            sending: Mutex::default(),
            pid: Mutex::default(),
            started: Instant::now(),
            has_greeted: AtomicBool::new(false),
            loaded: OnceLock::new(),
            end: OnceLock::new(),
            is_needed: AtomicBool::new(is_main),
            has_served: AtomicBool::new(false),
            calls: Arc::default(),
            claims: Arc::default(),
            idle: Mutex::default(),
            awaited: Mutex::default(),
            timer: Timer::new("opweave-patrol"),
        }
    }

    pub(super) fn pid(&self) -> Option<u32> {
        self.pid.lock().map(|pid| pid.as_raw_pid().cast_unsigned())
    }

    pub(super) fn is_loaded(&self) -> bool {
        self.loaded.get().is_some_and(Result::is_ok)
    }

    /// The error for the calls that it had, once it has ended or is being killed.
    pub(super) fn end(&self) -> Option<&Error> {
        self.end.get().map(|(why, _)| why)
    }

    pub(super) fn ended_at(&self) -> Option<Instant> {
        self.end.get().map(|&(_, at)| at)
    }

    /// Kills it, with whatever it has started, and returns the first reason for its end.
    pub(super) fn kill(&self, why: Error) -> Error {
        self.note_end(why.clone());
        self.pid.lock().inspect(|&pid| kill(pid));
        self.end().cloned().unwrap_or(why)
    }

    fn note_end(&self, why: Error) {
        let mut is_news = false;
        let (why, _) = self.end.get_or_init(|| {
            is_news = self.is_loaded() && self.is_needed.load(Relaxed);
            // Before anyone can see the end.
            self.launch.restarts.fetch_add(is_news.into(), Relaxed);
            (why, Instant::now())
        });
        if is_news {
            let path = self.launch.path().display();
            log_safely(|| tracing::warn!("{path}: {why}; it starts again if it is needed"));
        }
    }

    fn keep(&self, socket: UnixStream, load: &Order) {
        match self.launch.spawn(socket) {
            Err(error) => self.note_end(error),
            Ok(mut child) => {
                let pid = Pid::from_child(&child);
                *self.pid.lock() = Some(pid);
                let path = self.launch.path().display();
                log_safely(|| tracing::debug!("{path}: its worker is process {}", child.id()));
                match self.end() {
                    Some(_) => kill(pid),
                    None => self.order(load, None),
                }
                let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
                let wait = || rustix::process::waitid(WaitId::Pid(pid), options);
                // It fails if the program reaps all of its children itself.
                let is_ours = rustix::io::retry_on_intr(wait).is_ok();
                self.pid.lock().take().filter(|_| is_ours).inspect(|&pid| kill(pid));
                self.note_end(ending(child.wait().ok(), Arc::strong_count(&self.calls) - 1));
            }
        }
        _ = self.socket.shutdown(Shutdown::Both);
        self.close_idle_lanes();
    }

    /// A worker that does not take it is killed.
    pub(super) fn order(&self, order: &Order, file: Option<&File>) {
        let _turn = self.sending.lock();
        let sent = wire::encode(order).map(|order| socket::send(&self.socket, &order, &[], file));
        match sent {
            Ok(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => {
                let why = "the plugin's worker process was killed, since it stopped answering";
                self.kill(Error::new(ErrorKind::Crashed, why));
            }
            Err(error) => _ = self.kill(error),
            Ok(_) => {} // a closed socket is the keeper's to explain
        }
    }

    fn watch_memory(self: &Arc<Self>) {
        let Some(limit) = self.launch.memory_limit.filter(|_| self.end().is_none()) else { return };
        let process = self.clone();
        let scheduled = self.timer.schedule(Instant::now() + MEMORY_PERIOD, move || {
            if let Some(used) = process.pid().and_then(|pid| resident::excess(pid, limit)) {
                let why = format_args!(
                    "the plugin's worker process was killed, since it used {}MiB, more than \
                     CUSTOM_OP_MEMORY_LIMIT ({})",
                    used.div_ceil(1 << 20),
                    show_size(limit)
                );
                process.kill(Error::new(ErrorKind::OutOfMemory, why));
            }
            process.watch_memory();
        });
        _ = scheduled.map_err(|error| self.kill(error));
    }
}

/// The worker may have left its group.
fn kill(pid: Pid) {
    _ = rustix::process::kill_process_group(pid, Signal::KILL);
    _ = rustix::process::kill_process(pid, Signal::KILL);
}

fn ending(status: Option<ExitStatus>, calls: usize) -> Error {
    let signal = || status.unwrap_or_default().to_string().replace("signal:", "signal");
    let among = match calls {
        0 | 1 => String::new(),
        _ => format!(" with {calls} calls in flight, any of which may be the cause"),
    };
    let how = match status.map(|status| (status.code(), status.signal())) {
        None => "ended, and left no status since this program ignores or handles SIGCHLD".into(),
        Some((Some(super::worker::CORRUPTED), _)) => return wire::garbled(),
        Some((Some(code), _)) => format!("exited with status {code}{among}"),
        Some((_, Some(libc::SIGKILL))) => {
            format!("was killed with {}, perhaps for lack of memory", signal())
        }
        Some((_, Some(libc::SIGTERM | libc::SIGINT | libc::SIGHUP))) => {
            format!("was killed with {}", signal())
        }
        Some(_) => format!("crashed with {}{among}", signal()),
    };
    Error::new(ErrorKind::Crashed, format_args!("the plugin's worker process {how}"))
}
