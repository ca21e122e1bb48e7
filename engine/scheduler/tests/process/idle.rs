use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, mpsc};
use std::time::Duration;
use std::{fs, thread};

use opweave_scheduler::Scope;

use crate::{gate, in_children, scheduler, warm_up};

/// For each of the scheduler's threads: its state, processor time and context switches.
fn activity() -> Vec<(String, Vec<String>)> {
    let describe = |task: fs::DirEntry| {
        let read = |file| fs::read_to_string(task.path().join(file)).ok();
        let (stat, status) = (read("stat")?, read("status")?);
        let fields: Vec<_> = stat.split_once("(opweave-")?.1.split(' ').collect();
        let switches = status.lines().filter(|line| line.contains("ctxt_switches"));
        let (state, ticks) = (fields[1], &fields[12..14]);
        Some((state.into(), ticks.iter().copied().chain(switches).map(String::from).collect()))
    };
    fs::read_dir("/proc/self/task").unwrap().flatten().filter_map(describe).collect()
}

/// Whether, within ten seconds, the threads all sleep through a quarter of a second.
fn falls_quiet() -> bool {
    (0..40).any(|_| {
        let before = activity();
        assert!(before.len() >= 8, "both pools are warm");
        thread::sleep(Duration::from_millis(250));
        before.iter().all(|(state, _)| state == "S") && before == activity()
    })
}

#[test]
fn an_idle_scheduler_uses_no_processor_time() {
    in_children(1, |_| {
        let s = scheduler(|options| {
            options.idle_timeout = Duration::from_secs(3600);
            options.stall_timeout = Some(Duration::from_millis(10));
        });
        warm_up(&s);
        assert!(falls_quiet(), "{:?}", activity());
    });
}

#[test]
fn waiting_for_a_blocked_body_uses_no_processor_time() {
    in_children(1, |_| {
        let s = scheduler(|options| options.idle_timeout = Duration::from_secs(3600));
        warm_up(&s);
        let (var, (open, opened)) = (s.var(()), std::sync::mpsc::channel::<()>());
        let parent = s.op("parent", var.write()).blocking();
        parent
            .push(move |context, _| {
                let child = gate(context.scope().op("child", ()).blocking());
                thread::spawn(move || drop((opened.recv(), child)));
                context.scope().idle().wait()
            })
            .unwrap();
        s.op("next", var.read()).push(|_, _| Ok(())).unwrap();
        thread::scope(|threads| {
            let waiter = thread::Builder::new().name("opweave-waiter".into());
            waiter.spawn_scoped(threads, || s.idle().wait().unwrap()).unwrap();
            let _open = open;
            assert!(falls_quiet(), "{:?}", activity());
        });
    });
}

#[test]
fn threads_that_are_slow_to_exit_count_against_the_cap() {
    static ALIVE: AtomicUsize = AtomicUsize::new(0);
    static MOST: AtomicUsize = AtomicUsize::new(0);

    struct Lingers;

    impl Drop for Lingers {
        fn drop(&mut self) {
            thread::sleep(Duration::from_millis(2));
            ALIVE.fetch_sub(1, SeqCst);
        }
    }

    thread_local!(static COUNTED: Lingers = {
        MOST.fetch_max(ALIVE.fetch_add(1, SeqCst) + 1, SeqCst);
        Lingers
    });

    in_children(1, |_| {
        let s = scheduler(|options| {
            (options.custom_op_threads, options.idle_timeout) = (3, Duration::ZERO)
        });
        let call = || {
            let scope = s.scope();
            scope.op("call", ()).blocking().push(|_, ()| {
                COUNTED.with(|_| ());
                Ok(())
            })?;
            scope.idle().wait()
        };
        thread::scope(|threads| {
            (0..8).for_each(|_| _ = threads.spawn(|| (0..100).for_each(|_| call().unwrap())))
        });
        assert!((1..=3).contains(&MOST.load(SeqCst)), "{MOST:?} threads lived at once");
    });
}

#[test]
fn threads_that_retire_together_can_push_as_they_exit() {
    /// Meets the other thread's, and then pushes.
    struct Farewell(Scope, Arc<Barrier>, mpsc::Sender<()>);

    impl Drop for Farewell {
        fn drop(&mut self) {
            self.1.wait();
            let ran = self.2.clone();
            self.0.op("late", ()).blocking().push(move |_, ()| Ok(_ = ran.send(()))).unwrap();
        }
    }

    thread_local!(static FAREWELL: Cell<Option<Farewell>> = const { Cell::new(None) });

    in_children(10, |_| {
        let s = scheduler(|options| {
            (options.custom_op_threads, options.idle_timeout) = (2, Duration::ZERO)
        });
        let (both, (ran, runs)) = (Arc::new(Barrier::new(2)), mpsc::channel());
        for _ in 0..2 {
            let farewell = Farewell(s.scope(), both.clone(), ran.clone());
            let body = s.op("early", ()).blocking().push(move |_, ()| {
                farewell.1.wait();
                FAREWELL.set(Some(farewell));
                Ok(())
            });
            body.unwrap();
        }
        assert_eq!(runs.iter().take(2).count(), 2);
    });
}
