//! What a worker reports over its socket: its plugin, its log, and the calls that finish later.
//!
//! Such a call is *awaited* from before it is sent. While its thread is still with it, a result is
//! only stored. Once it is *left*, it is this module's to end: with its result, after its patience
//! has run out, or when the worker has gone.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{mem, thread};

use parking_lot::Mutex;

use super::pack::unpack_all;
use super::patience::Patience;
use super::process::{CHORE_TIME, POLL, Process};
use super::proxy::Callee;
use super::socket::{self, Packet};
use super::wire::{self, GREETING, Report};
use crate::base::{Error, ErrorKind, Result};
use crate::operator::host::{Later, Outputs, write_log};
use crate::operator::library::HiddenCopy;

/// How often the calls that were left are checked, and how much later that is for each of them.
const PATROL_PERIOD: Duration = Duration::from_millis(10);
const PERIOD_PER_CALL: Duration = Duration::from_micros(2);

#[derive(Default)]
pub(super) struct Awaited {
    attended: HashMap<u64, Option<Result<Outputs>>>,
    left: HashMap<u64, Left>,
    is_patrolled: bool,
    /// Whether the listener has ended, so that no call may be left any more.
    is_closed: bool,
}

pub(super) struct Left {
    pub(super) call: Arc<Later>,
    pub(super) callee: Callee,
    pub(super) patience: Patience,
    pub(super) _in_flight: Option<Arc<()>>,
}

impl Process {
    /// Whether it has ended, and all of its reports have been read.
    pub(super) fn is_drained(&self) -> bool {
        self.awaited.lock().is_closed
    }

    pub(super) fn expect(&self, id: u64) {
        self.awaited.lock().attended.insert(id, None);
    }

    /// The result of an attended call, if that has come.
    pub(super) fn take_result(&self, id: u64) -> Option<Result<Outputs>> {
        self.awaited.lock().attended.get_mut(&id)?.take()
    }

    pub(super) fn forget(&self, id: u64) {
        self.awaited.lock().attended.remove(&id);
    }

    /// Leaves a call, unless its result has come or never will.
    pub(super) fn leave(self: &Arc<Self>, id: u64, left: Left) -> bool {
        let mut awaited = self.awaited.lock();
        if awaited.is_closed || !matches!(awaited.attended.get(&id), Some(None)) {
            return false;
        }
        awaited.attended.remove(&id);
        awaited.left.insert(id, left);
        if !mem::replace(&mut awaited.is_patrolled, true) {
            drop(awaited);
            self.patrol_after(PATROL_PERIOD);
        }
        true
    }

    fn patrol_after(self: &Arc<Self>, period: Duration) {
        let process = self.clone();
        let scheduled = self.timer.schedule(Instant::now() + period, move || {
            let mut awaited = process.awaited.lock();
            awaited.is_patrolled = !awaited.left.is_empty();
            // Orders are sent without the lock, which the listener needs to keep the worker going.
            let mut due = vec![];
            for (&id, Left { call, patience, .. }) in &awaited.left {
                let is_cancelled = call.frame().is_some_and(|frame| frame.is_cancelled());
                if is_cancelled || patience.lateness(&process).is_some() {
                    due.push((id, patience.clone(), is_cancelled));
                }
            }
            let (count, is_patrolled) = (awaited.left.len() as u32, awaited.is_patrolled);
            drop(awaited);
            for (id, mut patience, is_cancelled) in due {
                let kill = patience.judge(&process, is_cancelled);
                let mut awaited = process.awaited.lock();
                let is_there = awaited.left.get_mut(&id).map(|it| it.patience = patience).is_some();
                drop(awaited);
                kill.filter(|_| is_there).map(|why| process.kill(why));
            }
            if is_patrolled {
                process.patrol_after(PATROL_PERIOD + PERIOD_PER_CALL * count);
            }
        });
        _ = scheduled.map_err(|error| self.kill(error));
    }

    /// The listener's work. `copy` is the file that the worker is to map, if it is a copy.
    pub(super) fn listen(&self, copy: Option<HiddenCopy>) {
        if let Err(error) = self.read_reports(copy) {
            self.kill(error);
        }
        // The socket closes a moment before the keeper learns why.
        let since = Instant::now();
        while self.end().is_none() && since.elapsed() < CHORE_TIME {
            thread::sleep(POLL);
        }
        let why = "the plugin's worker process was killed, since it closed its socket";
        let end = self.kill(Error::new(ErrorKind::Crashed, why));
        let mut awaited = self.awaited.lock();
        awaited.is_closed = true;
        let orphans: Vec<_> = mem::take(&mut awaited.left).into_values().collect();
        drop(awaited);
        super::call::end_orphans(orphans, self, &end);
    }

    fn read_reports(&self, mut copy: Option<HiddenCopy>) -> Result<()> {
        let receive = || socket::receive(&self.socket);
        match receive().map(|packet| packet.map(|it| String::from_utf8(it.message))) {
            Ok(None) => return Ok(()),
            Ok(Some(Ok(greeting))) if greeting == GREETING => self.has_greeted.store(true, Relaxed),
            _ => return Err(self.launch.blame_program(format_args!("is not {GREETING}"))),
        }
        while let Some(Packet { message, mut elements, .. }) = receive()? {
            match wire::decode(&message)? {
                Report::Loaded(description) => {
                    let description = description.map_err(Error::from);
                    let checked = self.launch.check_mapped(copy.take()).and(description);
                    let loaded = self.loaded.get_or_init(|| checked.map(|it| Mutex::new(Some(it))));
                    loaded.as_ref().map_err(Error::clone)?;
                }
                Report::Log(level, line) => write_log(level, &line),
                Report::Finished(id, values) => {
                    let unpack =
                        |values: Vec<_>| unpack_all(&values, &mut elements, &self.launch.pool);
                    self.finish(id, values.map_err(Error::from).and_then(unpack));
                }
            }
        }
        Ok(())
    }

    fn finish(&self, id: u64, result: Result<Outputs>) {
        self.has_served.store(true, Relaxed);
        let mut awaited = self.awaited.lock();
        if let Some(Left { call, patience, callee, .. }) = awaited.left.remove(&id) {
            drop((awaited, callee)); // before the run can return, so that it leaves nothing behind
            let result = patience.lateness(self).map_or(result, Err);
            if let Some(frame) = call.frame() {
                frame.adopt(result);
            }
        } else if let Some(place) = awaited.attended.get_mut(&id) {
            *place = Some(result);
        }
    }
}
