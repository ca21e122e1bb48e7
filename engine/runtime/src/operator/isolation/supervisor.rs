//! Keeping a plugin's worker going, and trying again what a crash has interrupted.
//!
//! Calls go to the *main* worker, which starts again after a crash. Nobody knows which of its calls
//! caused that. So each that can be repeated is tried again alone, in a *spare* worker, where any
//! crash is its own. They take turns with one spare, and new calls go on meanwhile.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::description::Description;
use super::helpers::Helpers;
use super::launch::Launch;
use super::process::{POLL, Process, Worker};
use crate::base::{Error, ErrorKind, Result};

/// The pause before a restart, which doubles with each worker in a row that has served no call.
const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// When no spare has become free for this long, one more starts. Its caller may hang, or be waiting
/// for the very call that needs a turn.
const LONGEST_TURN: Duration = Duration::from_millis(250);
/// How long a program may take to say that it is a worker.
const GREETING_TIME: Duration = Duration::from_secs(30);

/// How an attempt ends without a result.
pub(super) enum Setback {
    Failed(Error),
    /// The worker has ended, perhaps through no fault of this attempt.
    Lost(Error),
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<Setback> for Error {
    fn from(setback: Setback) -> Self {
        let (Setback::Failed(error) | Setback::Lost(error)) = setback;
        error
    }
}

pub(super) type IsCancelled<'a> = &'a dyn Fn() -> bool;

/// No worker is dropped under one of its locks, since that joins threads which may want them.
pub(crate) struct Supervisor {
    pub(super) launch: Arc<Launch>,
    main: Mutex<Main>,
    pub(super) helpers: Helpers,
    spares: Mutex<Spares>,
}

struct Main {
    worker: Worker,
    /// How many before it, in a row, ended without having served a call.
    failures: u32,
}

#[derive(Default)]
struct Spares {
    idle: Vec<Worker>,
    /// How many callers have one or wait for one, and how many of them have one.
    callers: usize,
    busy: usize,
    /// When the latest turn began. `None` while its spare is loading.
    since: Option<Instant>,
}

impl Supervisor {
    pub(super) fn start(launch: Launch) -> Result<(Self, Description)> {
        let launch = Arc::new(launch);
        let worker = Worker::start(&launch, true)?;
        wait_until_loaded(&worker.process, &|| false)?;
        let loaded = worker.process.loaded.get().and_then(|it| it.as_ref().ok()?.lock().take());
        let description = loaded.ok_or_else(super::wire::garbled)?;
        let main = Mutex::new(Main { worker, failures: 0 });
        Ok((
            Self { launch, main, helpers: Helpers::default(), spares: Mutex::default() },
            description,
        ))
    }

    /// The main worker and its helpers, as far as they are there without a restart.
    pub(super) fn running(&self) -> Vec<Arc<Process>> {
        if self.launch.is_inherited() {
            return vec![];
        }
        let mut all = self.helpers.processes();
        all.push(self.main.lock().worker.process.clone());
        all.retain(|process| process.is_loaded() && process.end().is_none());
        all
    }

    /// The system's numbers for those.
    pub(crate) fn pids(&self) -> Vec<u32> {
        self.running().iter().filter_map(|process| process.pid()).collect()
    }

    /// The main worker, with its plugin loaded.
    pub(super) fn main(&self, is_cancelled: IsCancelled<'_>) -> Result<Arc<Process>, Setback> {
        loop {
            let mut main = self.main.lock();
            let process = main.worker.process.clone();
            let Some(ended_at) = process.ended_at() else {
                drop(main);
                return reloaded(process, is_cancelled);
            };
            let failures = if process.has_served.load(Relaxed) { 0 } else { main.failures + 1 };
            let pause = (FIRST_PAUSE * ((1 << failures.min(16)) - 1)).min(LONGEST_PAUSE);
            if ended_at.elapsed() >= pause {
                let worker = Worker::start(&self.launch, true)?;
                let process = worker.process.clone();
                let old = std::mem::replace(&mut *main, Main { worker, failures });
                drop(main);
                drop(old);
                return reloaded(process, is_cancelled);
            }
            drop(main);
            pause_unless(is_cancelled)?;
        }
    }

    /// Starts the main worker again if it has ended, and fails unless it loads in time.
    pub(crate) fn revive(&self, is_late: IsCancelled<'_>) -> Result<()> {
        self.main(is_late).map(drop).map_err(|setback| match Error::from(setback) {
            error if error.kind() != ErrorKind::Cancelled => error,
            _ => Error::new(ErrorKind::Unavailable, "a plugin's worker process is still starting"),
        })
    }

    /// Makes an attempt that can be repeated, and if the worker is lost, another one alone.
    pub(super) fn attempt<T>(
        &self,
        attempt: impl Fn(&Arc<Process>) -> Result<T, Setback>,
    ) -> Result<T> {
        match self.main(&|| false).and_then(|process| attempt(&process)) {
            Err(Setback::Lost(_)) => self.alone(&|| false, attempt),
            result => Ok(result?),
        }
    }

    /// Makes an attempt in a worker that has no other call.
    pub(super) fn alone<T>(
        &self,
        is_cancelled: IsCancelled<'_>,
        attempt: impl Fn(&Arc<Process>) -> Result<T, Setback>,
    ) -> Result<T> {
        self.spares.lock().callers += 1;
        let turn = |must_be_new| {
            let (spare, is_new) = self.take_spare(must_be_new, is_cancelled)?;
            let loaded = wait_until_loaded(&spare.process, is_cancelled);
            self.spares.lock().since = Some(Instant::now());
            let result = loaded.and_then(|()| attempt(&spare.process));
            let mut spares = self.spares.lock();
            spares.busy -= 1;
            spares.idle.push(spare);
            let ended: Vec<_> =
                spares.idle.extract_if(.., |it| it.process.end().is_some()).collect();
            drop((spares, ended));
            result.map_err(|setback| if is_new { Setback::Failed(setback.into()) } else { setback })
        };
        let result = match turn(false) {
            // An earlier turn may have damaged it.
            Err(Setback::Lost(_)) => turn(true),
            result => result,
        };
        let mut spares = self.spares.lock();
        spares.callers -= 1;
        let unwanted = (spares.callers == 0).then(|| std::mem::take(&mut spares.idle));
        drop((spares, unwanted));
        Ok(result?)
    }

    /// Also returns whether it is new.
    fn take_spare(
        &self,
        must_be_new: bool,
        is_cancelled: IsCancelled<'_>,
    ) -> Result<(Worker, bool)> {
        while !is_cancelled() {
            let mut spares = self.spares.lock();
            let is_stuck = spares.since.is_some_and(|since| since.elapsed() >= LONGEST_TURN);
            if !spares.idle.is_empty() || spares.busy == 0 || is_stuck {
                let new = (must_be_new || spares.idle.is_empty())
                    .then(|| Worker::start(&self.launch, false));
                let (new, used) = (new.transpose()?, spares.idle.pop());
                (spares.busy, spares.since) = (spares.busy + 1, None);
                drop(spares);
                let spare = new.map(|new| (new, true)).or(used.map(|used| (used, false)));
                return spare.ok_or_else(super::wire::garbled);
            }
            drop(spares);
            thread::sleep(POLL);
        }
        Err(Error::cancelled())
    }
}

/// A plugin that has loaded before and refuses now is no fault of the caller's input.
fn reloaded(process: Arc<Process>, is_cancelled: IsCancelled<'_>) -> Result<Arc<Process>, Setback> {
    match (wait_until_loaded(&process, is_cancelled), process.loaded.get()) {
        (Err(_), Some(Err(refusal))) => {
            let why = format_args!("the plugin cannot start again: {refusal}");
            Err(Error::new(ErrorKind::Unavailable, why).into())
        }
        (waited, _) => waited.map(|()| process),
    }
}

/// A caller that gives up leaves the worker loading, or short deadlines would never let it finish.
fn wait_until_loaded(process: &Process, is_cancelled: IsCancelled<'_>) -> Result<(), Setback> {
    let launch = &process.launch;
    while !process.is_loaded() {
        let (has_greeted, waited) = (process.has_greeted.load(Relaxed), process.started.elapsed());
        if let Some(end) = process.end().filter(|_| process.is_drained() && !process.is_loaded()) {
            let has_greeted = process.has_greeted.load(Relaxed);
            return Err(match (process.loaded.get(), end.kind()) {
                (Some(Err(refusal)), _) => refusal.clone().into(),
                (_, ErrorKind::Crashed) if !has_greeted => {
                    Setback::Lost(launch.blame_program(format_args!("did not answer ({end})")))
                }
                _ => Setback::Lost(end.clone().context("while loading")),
            });
        } else if !has_greeted && waited >= GREETING_TIME {
            process.kill(launch.blame_program(format_args!("does not answer")));
        } else if let Some(most) = launch.setup_time().filter(|&most| waited >= most) {
            let why = format!("the plugin took more than {} s", most.as_secs());
            process.kill(Error::new(ErrorKind::Deadline, why));
        }
        pause_unless(is_cancelled)?;
    }
    Ok(())
}

pub(super) fn pause_unless(is_cancelled: IsCancelled<'_>) -> Result<()> {
    thread::sleep(POLL);
    if is_cancelled() { Err(Error::cancelled()) } else { Ok(()) }
}
