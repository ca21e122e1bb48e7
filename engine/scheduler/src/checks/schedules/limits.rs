//! Limits on groups, and the pool's fairness between them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::*;
use crate::{Group, Options, Scheduler};

/// A scheduler with this cap, and two groups that each have a limit of 1.
fn limited(cap: usize) -> (Scheduler, [Group; 2]) {
    let limits = vec![("a".into(), 1), ("b".into(), 1)];
    let groups = [0, 1].map(|at| Group::new().limited_by(Some(at)));
    (scheduler(Options { limits, ..options(1, cap) }), groups)
}

/// Makes bodies that fail if two of them overlap.
#[derive(Clone, Default)]
struct Alone(Arc<AtomicUsize>);

impl Alone {
    fn body(&self) -> impl FnOnce(&Context<'_>, ()) -> Result<()> + use<> {
        let inside = self.0.clone();
        move |_, ()| {
            assert_eq!(inside.fetch_add(1, SeqCst), 0, "the limit is exceeded");
            shuttle::thread::sleep(std::time::Duration::ZERO);
            inside.fetch_sub(1, SeqCst);
            Ok(())
        }
    }
}

#[test]
fn operations_that_wait_for_a_permit_hold_no_thread() {
    explore(|| {
        let ((s, [a, _]), met, alone) = (limited(2), Latch::new(2), Alone::default());
        s.op("holder", ()).blocking_in(a).push(met.meeting())?;
        (0..2).try_for_each(|_| s.op("parked", ()).blocking_in(a).push(alone.body()))?;
        s.op("other", ()).blocking().push(met.meeting())?;
        s.idle().wait()
    });
}

#[test]
fn two_limited_groups_call_each_other() {
    fn call(cap: usize) -> Result<()> {
        let (s, [a, b]) = limited(cap);
        for (outer, inner) in [(a, b), (b, a), (a, a)] {
            s.op("outer", ()).blocking_in(outer).push(move |context, ()| {
                let scope = context.scope();
                (0..2)
                    .try_for_each(|_| scope.op("in", ()).blocking_in(inner).push(|_, ()| Ok(())))?;
                scope.idle().wait()
            })?;
        }
        s.idle().wait()
    }
    explore(|| call(1));
    explore(|| call(2));
}

#[test]
fn nested_work_keeps_a_limit_whose_grant_has_no_thread() {
    fn call(cap: usize) -> Result<()> {
        let ((s, [a, _]), alone) = (limited(cap), Alone::default());
        for _ in 0..2 {
            let inner = alone.body();
            s.op("unlimited", ()).blocking().push(move |context, ()| {
                context.scope().op("inner", ()).blocking_in(a).push(inner)?;
                context.scope().idle().wait()
            })?;
        }
        s.op("top", ()).blocking_in(a).push(alone.body())?;
        s.idle().wait()
    }
    explore(|| call(1));
    explore(|| call(2));
}

#[test]
fn a_permit_lasts_until_its_token_but_not_for_work_left_behind() {
    explore(|| {
        let ((s, [a, _]), open) = (limited(1), Arc::new(AtomicUsize::new(0)));
        let opened = open.clone();
        s.op("later", ()).blocking_in(a).push(move |context, ()| {
            opened.store(1, SeqCst);
            let token = context.finish_later();
            thread::spawn("finisher", move || {
                opened.store(0, SeqCst);
                token.finish(Ok(()));
            });
            Ok(())
        })?;
        s.op("leaves work", ()).blocking_in(a).push(move |context, ()| {
            assert_eq!(open.load(SeqCst), 0);
            context.scope().op("left", ()).blocking().push(|_, ()| Ok(()))
        })?;
        s.op("unlimited", ()).blocking().push(move |context, ()| {
            context.scope().op("inner", ()).blocking_in(a).push(|_, ()| Ok(()))?;
            context.scope().idle().wait()
        })?;
        s.idle().wait()
    });
}

#[test]
fn a_cancellation_frees_parked_and_granted_operations() {
    explore(|| {
        let ((s, [a, _]), ran) = (limited(1), Latch::new(1));
        let doomed = s.scope();
        (0..3).try_for_each(|_| doomed.op("doomed", ()).blocking_in(a).push(|_, ()| Ok(())))?;
        s.op("after", ()).blocking_in(a).push(ran.arrival())?;
        doomed.cancel();
        ran.wait();
        s.idle().wait()
    });
}

#[test]
fn the_next_free_thread_goes_to_the_group_that_holds_the_fewest() {
    fn race(cap: usize) -> Result<()> {
        let (s, [slow, quick]) = (scheduler(options(1, cap)), [Group::new(), Group::new()]);
        let (started, first, rest) = (Latch::new(cap), Latch::new(1), Latch::new(1));
        for number in 0..cap + 2 {
            let (arrive, gate) =
                (started.clone(), if number == 0 { &first } else { &rest }.clone());
            s.op("slow", ()).blocking_in(slow).push(move |_, ()| {
                if number < cap {
                    arrive.arrive();
                }
                gate.wait();
                Ok(())
            })?;
        }
        started.wait();
        // Only one thread becomes free before this has run.
        s.op("quick", ()).blocking_in(quick).push(rest.arrival())?;
        first.arrive();
        s.idle().wait()
    }
    explore(|| race(1));
    explore(|| race(2));
}

#[test]
fn nested_work_gets_no_share_of_its_own() {
    explore(|| {
        let (s, [outer, inner]) = (scheduler(options(1, 2)), [Group::new(), Group::new()]);
        let (started, queued, pushed, ran) =
            (Latch::new(2), Latch::new(1), Latch::new(1), Latch::new(1));
        let latches = [&started, &queued, &pushed, &ran].map(Latch::clone);
        s.op("caller", ()).blocking_in(outer).push(move |context, ()| {
            let [started, queued, pushed, ran] = latches;
            started.arrive();
            queued.wait();
            // On the other thread, this would keep the earlier operation from ever running.
            context.scope().op("nested", ()).blocking_in(inner).push({
                let ran = ran.clone();
                move |_, ()| {
                    ran.wait();
                    Ok(())
                }
            })?;
            pushed.arrive();
            ran.wait();
            Ok(())
        })?;
        let arrive = started.clone();
        s.op("busy", ()).blocking_in(outer).push(move |_, ()| {
            arrive.arrive();
            pushed.wait();
            Ok(())
        })?;
        started.wait();
        s.op("earlier", ()).blocking_in(outer).push(ran.arrival())?;
        queued.arrive();
        s.idle().wait()
    });
}
