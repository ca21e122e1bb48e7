//! Pushing a run's operations, and blocking until they have ended.

use std::sync::Arc;
use std::thread;

use opweave_scheduler::{Batch, Scope, Var, Wait};

use smallvec::SmallVec;

use super::shares::Shares;
use super::{Executor, Run};
use crate::base::{Alarm, Error, ErrorKind, Result};
use crate::operator::host::Stopper;
use crate::tensor::Tensors;

impl Run {
    /// Runs every segment, and returns the graph's outputs.
    pub(crate) fn execute(self: Arc<Self>, executor: Executor<'_>) -> Result<Tensors> {
        let scheduler = executor.scheduler;
        match scheduler.enclosing_scope()? {
            None => {
                if self.plan.streams > 0 && self.settings.deadline.is_none() {
                    _ = self.caller.set(thread::current().id());
                }
                self.execute_in(&scheduler.scope(), true)?;
            }
            Some(scope) => {
                // This thread may be inside one of the run's operators when the deadline passes.
                let _alarm = self.set_alarm(executor)?;
                self.nest(&scope)?.get().wait()??;
            }
        }
        self.outputs()
    }

    /// Whether its caller must stay free to return when a call times out.
    pub(crate) fn watches_calls(&self) -> bool {
        self.plan.has_timed_calls && !self.predictor.resources.is_naive
    }

    /// Has the run stopped at its deadline or a call's, except in naive mode, which starts no thread.
    pub(super) fn set_alarm(self: &Arc<Self>, executor: Executor<'_>) -> Result<Option<Alarm>> {
        if self.watches_calls() {
            let run = Arc::downgrade(self);
            let stop = Box::new(move |why| _ = run.upgrade().inspect(|run| run.ending.stop(why)));
            _ = self.stopper.set(Arc::new(Stopper { timer: executor.timer.clone(), stop }));
        }
        let run = Arc::downgrade(self);
        let stop = move || _ = run.upgrade().inspect(|run| run.ending.stop(run.late()));
        let deadline = self.settings.deadline.filter(|_| !self.predictor.resources.is_naive);
        deadline.map(|deadline| executor.timer.set(deadline, stop)).transpose()
    }

    /// Inside a body: pushes one nested operation, which holds all the ordered state meanwhile. The
    /// result is its value, so that a run that nobody waits for does not fail the body.
    pub(super) fn nest(self: &Arc<Self>, scope: &Scope) -> Result<Var<Result<()>>> {
        let (run, result) = (self.clone(), scope.var(Ok(())));
        let states: Vec<_> = self.states.steps.values().map(|(_, turn)| turn.overwrite()).collect();
        let hint =
            if states.is_empty() { "" } else { " (one with ordered state must be cloned there)" };
        let op = scope.op("predictor", (result.write(), states)).priority(self.settings.priority);
        let pushed = op.blocking().push(move |context, (result, _)| {
            run.ending.attach(context.scope());
            *result = run.execute_in(context.scope(), false);
            _ = context.scope().idle().wait(); // for what a deadline has left running
            Ok(())
        });
        let place = format_args!("running a predictor inside an operator{hint}");
        pushed.map_err(|error| Error::from(error).context(place))?;
        Ok(result)
    }

    fn execute_in(self: &Arc<Self>, scope: &Scope, takes_turns: bool) -> Result<()> {
        let deadline = self.settings.deadline;
        if deadline.is_none() && !(takes_turns && self.has_runs_ahead()) {
            let batch = self.batch(scope, takes_turns)?;
            return self.outcome(if self.refuses { batch.or_refuse() } else { batch }.run());
        }
        if self.is_brief {
            match self.batch(scope, takes_turns)?.or_refuse().run() {
                Err(error) if error.kind() == ErrorKind::Overloaded => self.reset_turns(),
                ended => return self.outcome(ended),
            }
        }
        let wait = |mut wait: Wait<()>| match deadline {
            Some(deadline) => wait.wait_until(deadline),
            None => wait.wait(),
        };
        let push = |is_first_try| match takes_turns {
            true => self.admit(scope, is_first_try),
            false => self.try_push(scope, false),
        };
        let mut is_pushed = push(true)?;
        while !is_pushed {
            // In this order, since a later run may take the room that it pushes this one into.
            let room = scope.room();
            let gave_up = self.ending.admission().is_none() && wait(room).is_err();
            if gave_up && deadline.is_some() || self.settings.is_late() {
                // A later run may have pushed it meanwhile.
                self.ending.stop(self.late());
                scope.cancel();
                return Err(self.late());
            }
            is_pushed = push(false)?;
        }
        // Known before the cancellation, which can cause failures of its own.
        self.outcome(wait(scope.idle())).inspect_err(|_| scope.cancel())
    }

    /// The run's result, given that of the wait for its operations.
    pub(super) fn outcome(&self, waited: opweave_scheduler::Result<()>) -> Result<()> {
        self.ending.outcome(waited, || self.late())
    }

    /// Pushes the run, or returns false if it must first wait for room.
    pub(super) fn try_push(self: &Arc<Self>, scope: &Scope, takes_turns: bool) -> Result<bool> {
        match self.batch(scope, takes_turns)?.or_refuse().push() {
            Err(error) if error.kind() == ErrorKind::Overloaded && !self.refuses => {
                self.reset_turns();
                Ok(false)
            }
            pushed => Ok(pushed.map(|()| true)?),
        }
    }

    pub(super) fn batch<'s>(
        self: &Arc<Self>,
        scope: &'s Scope,
        takes_turns: bool,
    ) -> Result<Batch<'s>> {
        let batch = scope.batch();
        let threads = self.predictor.resources.pool_threads;
        let mut ends = Vec::<SmallVec<[Var<()>; 1]>>::with_capacity(self.plan.bundles.len());
        for (place, bundle) in self.plan.bundles.iter().enumerate() {
            let (count, mut own) = (bundle.segments.len(), SmallVec::new());
            let shares = (count > 1).then(|| Shares::new(count, threads));
            for part in 0..count.min(threads) {
                let number = bundle.segments[shares.as_ref().map_or(0, |it| it.range(part).start)];
                let (run, at, end) =
                    (self.clone(), self.plan.segments[number].steps[0], scope.var(()));
                let after: Vec<_> =
                    bundle.after.iter().flat_map(|&other| &ends[other]).map(Var::read).collect();
                // An overwrite, so that a failed or skipped run does not stop later ones.
                let state = self.states.steps.get(&at).filter(|_| takes_turns);
                let access = (after, end.write(), state.map(|(_, turn)| turn.overwrite()));
                let first = &self.plan.steps[at];
                let op = batch.op(first.name.clone(), access).priority(self.settings.priority);
                let op = if first.may_block() { op.blocking_in(first.group) } else { op };
                let (turn, shares) = (self.turn(at), shares.clone());
                op.push(move |context, _| match shares {
                    None => Ok(run.segment(number, turn, context)?),
                    Some(shares) => {
                        let segments = &run.plan.bundles[place].segments;
                        Ok(shares
                            .take(part)
                            .try_for_each(|it| run.segment(segments[it], None, context))?)
                    }
                })?;
                own.push(end);
            }
            ends.push(own);
        }
        Ok(batch)
    }
}
