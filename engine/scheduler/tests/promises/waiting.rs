use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake};
use std::thread;
use std::time::{Duration, Instant};

use opweave_scheduler::ErrorKind;

use crate::{fail, gate, messages, threaded, until, with};

#[test]
fn a_wait_covers_only_what_was_pushed_before_it() {
    threaded(|s| {
        let first = gate(s, ());
        let wait = s.idle();
        let _second = gate(s, ());
        drop(first);
        wait.wait().unwrap();
        assert_eq!(s.stats().pending, 1);
    });
}

#[test]
fn a_missed_deadline_loses_no_failure() {
    threaded(|s| {
        s.op("early", ()).push(|_, ()| fail("early")).unwrap();
        let open = gate(s, ());
        let late = s.idle().wait_until(Instant::now() + Duration::from_millis(10)).unwrap_err();
        assert_eq!(late.kind(), ErrorKind::Deadline);
        drop(open);
        assert_eq!(messages(&s.idle().wait().unwrap_err()), ["early"]);
    });
}

#[test]
fn a_future_is_woken_when_its_value_is_known() {
    struct Tell(mpsc::Sender<()>);

    impl Wake for Tell {
        fn wake(self: Arc<Self>) {
            self.0.send(()).unwrap();
        }
    }

    threaded(|s| {
        let (var, (tell, told)) = (s.var(9), mpsc::channel());
        let (open, waker) = (gate(s, var.write()), Arc::new(Tell(tell)).into());
        let (mut future, mut context) = (pin!(var.get()), Context::from_waker(&waker));
        assert!(future.as_mut().poll(&mut context).is_pending());
        drop(open);
        told.recv().unwrap();
        assert!(matches!(future.poll(&mut context), Poll::Ready(Ok(9))));
    });
}

#[test]
fn a_full_scheduler_holds_back_or_refuses_pushes_from_outside() {
    with(
        |options| options.max_pending = 4,
        |s| {
            let count = s.var(0);
            let open = gate(s, count.write());
            let add = || s.op("add", count.write());
            (0..3).for_each(|_| add().or_refuse().push(|_, count| Ok(*count += 1)).unwrap());
            let refused = add().or_refuse().push(|_, _| Ok(())).unwrap_err();
            assert_eq!(refused.kind(), ErrorKind::Overloaded);
            assert!(s.room().wait_until(Instant::now()).is_err());
            thread::scope(|threads| {
                threads.spawn(|| {
                    for _ in 0..1000 {
                        add().push(|_, count| Ok(*count += 1)).unwrap();
                        assert!(s.stats().pending <= 4);
                    }
                });
                drop(open);
            });
            assert_eq!(count.get().wait().unwrap(), 1003);
            s.room().wait().unwrap();
        },
    );
}

#[test]
fn a_loop_that_never_waits_keeps_memory_flat_and_nested_pushes_proceed() {
    const OPERATIONS: usize = 100_000;
    const LIMIT: usize = 64;
    with(
        |options| options.max_pending = LIMIT,
        |s| {
            // Each input goes with one reference to the count of inputs made.
            let (total, made, mut most_alive) = (s.var(0), Arc::new(AtomicUsize::new(0)), 0);
            for step in 0..OPERATIONS {
                let (mut input, count) = (Vec::with_capacity(1 << 20), made.clone());
                input.push(1_u8);
                most_alive = most_alive.max(Arc::strong_count(&made) - 1);
                made.fetch_add(1, SeqCst);
                let slow = s.op("slow", total.write()).blocking();
                slow.push(move |context, total| {
                    if step % 1000 == 0 {
                        // So slow that the pusher runs into the limit.
                        until(|| count.load(SeqCst) > step + LIMIT);
                        let (scope, var) = (context.scope(), context.scope().var(()));
                        let open = gate(scope, var.write());
                        for _ in 0..2 * LIMIT {
                            scope.op("nested", var.write()).push(|_, _| Ok(()))?;
                        }
                        drop(open);
                    }
                    Ok(*total += usize::from(input[0]))
                })
                .unwrap();
            }
            s.idle().wait().unwrap();
            assert_eq!((total.get().wait().unwrap(), most_alive), (OPERATIONS, LIMIT + 1));
        },
    );
}

#[test]
fn a_scope_does_not_wait_for_a_pool_that_others_keep_busy() {
    with(
        |options| options.cpu_threads = 1,
        |s| {
            let (held, (open, opened), (start, started)) =
                (s.var(0), mpsc::channel::<()>(), mpsc::channel());
            let hold = s.op("hold", held.write()).push(move |_, _| {
                start.send(()).unwrap();
                _ = opened.recv();
                Ok(())
            });
            hold.map(|()| started.recv()).unwrap().unwrap();
            for is_cancelled in [false, true] {
                let (scope, value) = (s.scope(), s.var(0));
                (0..100).for_each(|_| s.op("behind", held.write()).push(|_, _| Ok(())).unwrap());
                scope.op("ours", value.write()).push(|_, _| Ok(())).unwrap();
                if is_cancelled {
                    scope.cancel();
                    let deadline = Instant::now() + Duration::from_secs(20);
                    assert_eq!(
                        scope.idle().wait_until(deadline).unwrap_err().kind(),
                        ErrorKind::Cancelled
                    );
                } else {
                    scope.idle().wait().unwrap();
                    assert_eq!(value.version(), 1);
                }
            }
            drop(open);
        },
    );
}
