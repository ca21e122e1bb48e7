//! Ordered state: the order in which one clone's runs reach it, and keeping its states in step.
//!
//! 1. A step with ordered state writes a variable of its clone, so its calls come in push order.
//! 2. Runs that find no room queue up, and are pushed in that order by whichever of them is waited
//!    for. So none overtakes another, and none waits for one that nobody polls.
//! 3. A run that is stopped may have called some ordered steps and not others. Their states then
//!    disagree, so the clone refuses all later calls of them. That is known in time, since a skipped
//!    step's [`Turn`] is dropped before its variable goes to the next run.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::{Arc, Weak};

use opweave_scheduler::{Scheduler, Scope, Var};
use parking_lot::Mutex;

use super::Run;
use crate::base::{Error, ErrorKind, Result};
use crate::operator::host::States;
use crate::plan::Plan;

/// The bits of a run's `turns`.
const TOOK_ONE: u8 = 1;
const MISSED_ONE: u8 = 2;

/// What one clone of a predictor owns.
#[derive(Default)]
pub(crate) struct OrderedStates {
    /// For each step with ordered state: its kernel's, if it is a call, and the variable of rule 1.
    pub(super) steps: HashMap<usize, (Option<Arc<States>>, Var<()>)>,
    /// Those of subgraphs, by step and position. The step's variable orders all that is in them.
    bodies: HashMap<(usize, usize), Arc<Self>>,
    waiting: Mutex<VecDeque<(Weak<Run>, Scope)>>,
    disagree: AtomicBool,
}

impl OrderedStates {
    /// Inside a body the variables belong to that body, which is then the only place to run it.
    pub(crate) fn new(plan: &Plan, scheduler: &Scheduler) -> Arc<Self> {
        let mut all = Self::default();
        for &at in &plan.ordered_steps {
            let (step, scope) = (&plan.steps[at], scheduler.enclosing_scope().ok().flatten());
            let states = step.kernel().and_then(|kernel| kernel.new_states());
            all.steps.insert(at, (states, scope.as_ref().unwrap_or(scheduler).var(())));
            for (position, body) in step.flow().iter().flat_map(|flow| &flow.bodies).enumerate() {
                all.bodies.extend(
                    body.plan.iter().map(|plan| ((at, position), Self::new(plan, scheduler))),
                );
            }
        }
        Arc::new(all)
    }

    pub(super) fn of_body(&self, step: usize, position: usize) -> Arc<Self> {
        self.bodies.get(&(step, position)).cloned().unwrap_or_default()
    }

    /// Whether a step is one of several with ordered state.
    fn has_peers(&self, step: usize) -> bool {
        self.steps.len() > 1 && self.steps.contains_key(&step)
    }
}

impl Run {
    /// Whether its place among its clone's runs matters. In naive mode each has ended before the next.
    pub(super) fn queues(&self) -> bool {
        !self.states.steps.is_empty() && !self.predictor.resources.is_naive
    }

    /// Pushes a top-level run, or returns false if it must wait for room and then try again.
    pub(super) fn admit(self: &Arc<Self>, scope: &Scope, is_first_try: bool) -> Result<bool> {
        if !self.queues() {
            return self.try_push(scope, true);
        }
        // Dropped after the lock, since dropping a run or waking it calls others' code.
        let mut pushed = Vec::new();
        let mut waiting = self.states.waiting.lock();
        if is_first_try {
            waiting.push_back((Arc::downgrade(self), scope.clone()));
        }
        while let Some((run, scope)) = waiting.front() {
            if let Some(run) = run.upgrade() {
                let is_stopped = run.ending.verdict().is_some();
                let result = if is_stopped { Ok(true) } else { run.try_push(scope, true) };
                let must_wait = matches!(result, Ok(false));
                if !must_wait && !is_stopped {
                    run.ending.set_admission(result.map(drop));
                }
                pushed.push(run);
                if must_wait {
                    break;
                }
            }
            waiting.pop_front();
        }
        let admission = self.ending.admission();
        let is_refused = self.refuses && admission.is_none();
        if is_refused {
            waiting.retain(|(run, _)| run.as_ptr() != Arc::as_ptr(self));
        }
        drop(waiting);
        let others = pushed.iter().filter(|run| !Arc::ptr_eq(run, self));
        others.filter(|run| run.ending.admission().is_some()).for_each(|run| run.ending.wake());
        if is_refused {
            return Err(Error::new(ErrorKind::Overloaded, "earlier runs are waiting for room"));
        }
        admission.transpose().map(|admitted| admitted.is_some())
    }

    /// Whether earlier runs of its clone are waiting for room.
    pub(super) fn has_runs_ahead(&self) -> bool {
        self.queues() && !self.states.waiting.lock().is_empty()
    }

    /// A turn for a step, if rule 3 concerns it.
    pub(super) fn turn(self: &Arc<Self>, step: usize) -> Option<Turn> {
        self.states.has_peers(step).then(|| Turn(Some(self.clone())))
    }

    /// Notes that a step's call was cancelled, so that its state may or may not have advanced.
    pub(super) fn cut_short(&self, step: usize) {
        if self.states.has_peers(step) {
            self.states.disagree.store(true, Release);
        }
    }

    /// Forgets the turns that were dropped with a push that was refused.
    pub(super) fn reset_turns(&self) {
        self.turns.store(0, Release);
    }
}

/// A run's turn at one ordered step. Dropping it unused means that the step was skipped.
pub(super) struct Turn(Option<Arc<Run>>);

impl Turn {
    /// Fails if the step must not be called.
    pub(super) fn take(mut self, step: usize) -> Result<()> {
        let Some(run) = self.0.take() else { return Ok(()) };
        let take = |turns| (turns & MISSED_ONE == 0).then_some(turns | TOOK_ONE);
        run.turns.fetch_update(AcqRel, Acquire, take).map_err(|_| Error::cancelled())?;
        match run.states.disagree.load(Acquire).then(|| run.plan.steps[step].origin()).flatten() {
            None => Ok(()),
            Some(origin) => Err(Error::states_disagree().arising_in(|| origin)),
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        if let Some(run) = &self.0
            && run.turns.fetch_or(MISSED_ONE, AcqRel) & TOOK_ONE != 0
        {
            run.states.disagree.store(true, Release);
        }
    }
}
