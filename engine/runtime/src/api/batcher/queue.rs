//! The runs that wait: which are admitted, and which make up the next batch.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::BatchOptions;
use super::request::Request;
use crate::api::lengths;
use crate::base::{Error, ErrorKind, Result};

/// How much the latest batch counts in the averages.
const WEIGHT: f64 = 0.125;
/// A run is admitted if it would keep its deadline even at a multiple of the expected wait. These are
/// the least and the most, since waits vary more with some graphs and clients than with others.
const MARGIN: (f64, f64) = (2.0, 8.0);
/// A run that takes this much of its time raises the multiple by the first factor. Every other batch
/// lowers it by the second.
const CLOSE_CALL: (f64, [f64; 2]) = (0.7, [1.2, 0.9995]);

pub(super) type Members = Vec<Arc<Request>>;

pub(super) struct Queue {
    /// By priority, and then by arrival.
    requests: VecDeque<Arc<Request>>,
    /// The halves of batches that have failed, which go first.
    retries: VecDeque<Members>,
    /// The recent averages of a batch's seconds and of its runs.
    pace: Option<(f64, f64)>,
    margin: f64,
}

impl Default for Queue {
    fn default() -> Self {
        Self { requests: VecDeque::new(), retries: VecDeque::new(), pace: None, margin: MARGIN.0 }
    }
}

impl Queue {
    pub(super) fn len(&self) -> usize {
        self.requests.len() + self.retries.iter().map(Vec::len).sum::<usize>()
    }

    /// For a request that must wait behind `running` batches, of which the newest began at `since`.
    pub(super) fn admit(
        &self,
        request: &Request,
        options: &BatchOptions,
        (running, since): (usize, Instant),
    ) -> Result<()> {
        let refuse = |why: String| Err(Error::new(ErrorKind::Overloaded, why));
        if self.len() >= options.max_queue {
            return refuse(format!("the queue is full, with {} runs", self.len()));
        }
        let Some(deadline) = request.options.deadline else { return Ok(()) };
        // Batches that are slower than usual show before they have ended.
        let (usual, runs) = self.pace.unwrap_or((0.0, options.max_batch as f64));
        let batch = usual.max(request.arrived.saturating_duration_since(since).as_secs_f64());
        let wait = batch * (1.0 + self.place_of(request) as f64 / runs) / running as f64;
        let left = deadline.saturating_duration_since(request.arrived).as_secs_f64();
        if self.margin * wait + batch > left {
            return refuse(format!(
                "the queue is too long: the run could take up to {:.1} ms, and its deadline is in {:.1} ms",
                (self.margin * wait + batch) * 1e3,
                left * 1e3
            ));
        }
        Ok(())
    }

    pub(super) fn push(&mut self, request: Arc<Request>) {
        self.requests.insert(self.place_of(&request), request);
    }

    pub(super) fn retry(&mut self, members: Members) {
        self.retries.push_back(members);
    }

    /// The caller must hold the request, so that it is not freed here.
    pub(super) fn remove(&mut self, request: &Arc<Request>) {
        if let Some(at) = self.requests.iter().position(|it| Arc::ptr_eq(it, request)) {
            self.requests.remove(at);
        }
    }

    /// The oldest run, with those behind it that suit it.
    pub(super) fn next_batch(&mut self, max_batch: usize) -> Option<Members> {
        if let Some(members) = self.retries.pop_front() {
            return Some(members);
        }
        let first = self.requests.pop_front()?;
        let (key, priority) = (first.key, first.options.priority);
        let lengths = lengths::like(first.length);
        let mut room = key.map_or(0, |_| max_batch.saturating_sub(first.rows));
        let (mut members, mut at) = (vec![first], 0);
        let is_candidate = |it: &&Arc<Request>| it.options.priority == priority;
        while let Some(other) = self.requests.get(at).filter(is_candidate).filter(|_| room > 0) {
            if other.key == key && other.rows <= room && lengths.contains(&other.length) {
                room -= other.rows;
                members.extend(self.requests.remove(at));
            } else {
                at += 1;
            }
        }
        Some(members)
    }

    /// Notes how long a batch has held its place.
    pub(super) fn learn(&mut self, began: Instant, time: Duration, members: &Members) {
        let was_close = |it: &Arc<Request>| {
            let allowed = it.options.deadline.map(|at| at.saturating_duration_since(it.arrived));
            let waited = began.saturating_duration_since(it.arrived);
            // A deadline that is too near for the run itself says nothing of the queue.
            allowed.is_some_and(|all| waited > all / 4 && waited + time > all.mul_f64(CLOSE_CALL.0))
        };
        let factor = CLOSE_CALL.1[usize::from(!members.iter().any(was_close))];
        self.margin = (self.margin * factor).clamp(MARGIN.0, MARGIN.1);
        let latest = (time.as_secs_f64(), members.len() as f64);
        let (seconds, runs) = self.pace.get_or_insert(latest);
        *seconds += WEIGHT * (latest.0 - *seconds);
        *runs += WEIGHT * (latest.1 - *runs);
    }

    fn place_of(&self, request: &Request) -> usize {
        self.requests.partition_point(|it| it.options.priority >= request.options.priority)
    }
}
