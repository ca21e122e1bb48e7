//! Which lane a thread of the host uses, and when lanes are closed.

use std::cell::RefCell;
use std::mem;
use std::sync::Arc;

use super::lane::Lane;
use super::process::Process;
use super::wire::Order;
use crate::base::{Error, Result, Shrink};

thread_local! {
    /// The lanes in which this thread is serving a nested call, with their processes. Their threads in
    /// the worker are waiting, and so can run that call too.
    static LENT: RefCell<Vec<(u64, Lane)>> = const { RefCell::new(Vec::new()) };
}

#[derive(Default)]
pub(super) struct Idle {
    /// The last is used first.
    lanes: Vec<Lane>,
    /// How many of them, from the first, have not been used since the last [`Shrink::shrink`].
    unused: usize,
    is_watched: bool,
}

impl Process {
    /// Lets `work` use a lane in which this thread has the turn. It must leave it so, or else the
    /// process must have ended.
    pub(super) fn with_lane<T, E: From<Error>>(
        self: &Arc<Self>,
        work: impl FnOnce(&mut Option<Lane>) -> Result<T, E>,
    ) -> Result<T, E> {
        let lent = self.take_lent();
        let is_lent = lent.is_some();
        let lane = lent.map_or_else(|| self.idle_lane(), Ok)?;
        let (top, mut lane) = (lane.top, Some(lane));
        let result = work(&mut lane);
        if let Some(mut lane) = lane {
            lane.top = top;
            if is_lent { self.lend(lane) } else { self.put_back(lane) }
        }
        result
    }

    /// Offers a lane to the nested calls that run on this thread, until it is taken back.
    pub(super) fn lend(&self, lane: Lane) {
        _ = LENT.try_with(|lent| lent.borrow_mut().push((self.id, lane)));
    }

    pub(super) fn take_lent(&self) -> Option<Lane> {
        let take = |lent: &RefCell<Vec<(u64, Lane)>>| {
            let mut lent = lent.borrow_mut();
            lent.iter().rposition(|&(id, _)| id == self.id).map(|at| lent.remove(at).1)
        };
        LENT.try_with(take).ok()?
    }

    fn idle_lane(&self) -> Result<Lane> {
        let mut idle = self.idle.lock();
        let lane = idle.lanes.pop();
        idle.unused = idle.unused.min(idle.lanes.len());
        drop(idle);
        let open = |lane: &Lane| self.order(&Order::OpenLane, Some(lane.file()));
        lane.map_or_else(|| Lane::create().inspect(open), Ok)
    }

    pub(super) fn close_idle_lanes(&self) {
        mem::take(&mut self.idle.lock().lanes).into_iter().for_each(Lane::close);
    }

    fn put_back(self: &Arc<Self>, lane: Lane) {
        if lane.has_expired() {
            return lane.close();
        }
        let mut idle = self.idle.lock();
        if self.end().is_none() {
            let is_much = lane.has_grown() || !idle.lanes.is_empty();
            idle.lanes.push(lane);
            if is_much && !mem::replace(&mut idle.is_watched, true) {
                drop(idle);
                self.launch.reaper.watch(Arc::downgrade(self) as _);
            }
        }
    }
}

impl Shrink for Process {
    fn shrink(&self) -> bool {
        let mut guard = self.idle.lock();
        let idle = &mut *guard;
        idle.lanes.drain(..idle.unused.min(idle.lanes.len())).for_each(Lane::close);
        (idle.unused, idle.is_watched) = (idle.lanes.len(), !idle.lanes.is_empty());
        idle.is_watched
    }
}
