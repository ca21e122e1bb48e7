//! Sleep and wake-up in the compute pool: no task is left while a thread that could run it sleeps.

use super::*;
use crate::{Options, Priority};

/// Twice, so that the second round meets threads at every stage of falling asleep.
fn meet_twice(priorities: &[Priority]) -> Result<()> {
    let s = scheduler(options(priorities.len(), 1));
    for _ in 0..2 {
        let all = Latch::new(priorities.len());
        for &priority in priorities {
            s.op("meet", ()).priority(priority).push(all.meeting())?;
        }
        all.wait();
    }
    Ok(())
}

#[test]
fn one_thread_wakes_for_the_inbox() {
    explore(|| meet_twice(&[Priority::Normal]));
}

#[test]
fn every_thread_wakes_for_the_backlog() {
    explore(|| meet_twice(&[Priority::Normal; 3]));
}

#[test]
fn every_thread_wakes_for_the_queues() {
    explore(|| meet_twice(&[Priority::High, Priority::Low]));
}

#[test]
fn every_thread_wakes_for_a_queue_and_the_inbox() {
    explore(|| meet_twice(&[Priority::High, Priority::Normal]));
}

#[test]
fn threads_that_stood_back_for_short_bodies_return() {
    explore(|| {
        let (s, both) = (scheduler(options(2, 1)), Latch::new(2));
        (0..8).try_for_each(|_| s.op("short", ()).push(|_, ()| Ok(())))?;
        (0..2).try_for_each(|_| s.op("meet", ()).push(both.meeting()))?;
        both.wait();
        Ok(())
    });
}

#[test]
fn a_batch_that_one_thread_took_is_shared() {
    explore(|| {
        let (s, both, pushed) = (scheduler(options(2, 1)), Latch::new(2), Latch::new(2));
        // A thread comes from this one to the batch without searching.
        s.op("before", ()).priority(Priority::High).push(pushed.meeting())?;
        let batch = s.batch();
        batch.op("meet", ()).push(both.meeting())?;
        batch.op("meet", ()).push(both.meeting())?;
        batch.push()?;
        pushed.arrive();
        both.wait();
        Ok(())
    });
}

#[test]
fn successors_that_one_thread_released_are_shared() {
    explore(|| {
        let (s, both) = (scheduler(options(2, 1)), Latch::new(2));
        let value = s.var(0);
        s.op("write", value.write()).push(append(1))?;
        for meet in [both.meeting(), both.meeting()] {
            s.op("read", value.read()).push(|context, _| meet(context, ()))?;
        }
        both.wait();
        Ok(())
    });
}

#[test]
fn a_waiter_that_leaves_strands_no_backlog() {
    explore(|| {
        let (s, ran) = (scheduler(options(1, 1)), Latch::new(3));
        s.op("covered", ()).push(ran.arrival())?;
        let idle = s.idle();
        s.op("later", ()).push(ran.arrival())?;
        s.op("later", ()).push(ran.arrival())?;
        idle.wait()?;
        ran.wait();
        Ok(())
    });
}

#[test]
fn a_parallel_loop_gets_its_helper_and_outlasts_it() {
    explore(|| {
        let s = scheduler(options(2, 1));
        let done = s.var(());
        s.op("loops", done.write()).push(|context, ()| {
            (0..2).try_for_each(|_| {
                let (both, finished) = (Latch::new(2), crate::sync::Mutex::new(0));
                context.parallel_for(2, 2, |index| {
                    both.arrive();
                    both.wait();
                    *finished.lock() += index + 1;
                    Ok(())
                })?;
                assert_eq!(*finished.lock(), 3);
                Ok(())
            })
        })?;
        done.get().wait()
    });
}

#[test]
fn snapshots_and_the_watchdog_hold_nothing_up() {
    explore(|| {
        let timeout = std::time::Duration::from_secs(1);
        let s = scheduler(Options { stall_timeout: Some(timeout), ..options(1, 1) });
        let value = s.var(0);
        s.op("first", value.write()).blocking().push(append(1))?;
        s.op("second", value.write()).push(append(2))?;
        thread::spawn("clock", move || crate::sync::clock::advance(2 * timeout));
        assert!(s.snapshot().running.len() <= 2);
        assert_eq!(value.get().wait()?, 12);
        Ok(())
    });
}

#[test]
fn a_scope_s_waiter_finds_its_operations_behind_others_in_the_backlog() {
    explore(|| {
        let s = scheduler(options(1, 1));
        let (started, may_end, ours, theirs) = (Latch::new(2), Latch::new(2), s.scope(), s.scope());
        let (start, end, value) = (started.meeting(), may_end.meeting(), s.var(0));
        // It keeps the pool's only thread.
        s.op("hold", ())
            .push(move |context, ()| start(context, ()).and_then(|()| end(context, ())))?;
        started.arrive();
        started.wait();
        for digit in [1, 2] {
            theirs.op("theirs", ()).push(|_, ()| Ok(()))?;
            ours.op("ours", value.write()).push(append(digit))?;
        }
        ours.idle().wait()?;
        assert_eq!(value.version(), 2);
        may_end.arrive();
        theirs.idle().wait()
    });
}

#[test]
fn a_scope_s_wait_covers_what_a_worker_is_collecting() {
    explore(|| {
        let s = scheduler(options(2, 1));
        let (scope, value) = (s.scope(), s.var(0));
        for digit in [1, 2] {
            s.op("other", ()).push(|_, ()| Ok(()))?;
            scope.op("ours", value.write()).push(append(digit))?;
            scope.idle().wait()?;
            assert_eq!(value.version(), digit as u64);
        }
        Ok(())
    });
}
