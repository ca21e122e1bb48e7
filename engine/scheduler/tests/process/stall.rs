use std::sync::mpsc;
use std::time::Duration;

use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::{gate, in_children, scheduler};

const TIMEOUT: Duration = Duration::from_millis(20);

struct Warnings(mpsc::Sender<String>);

impl Log for Warnings {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.level() == Level::Warn
    }

    fn log(&self, record: &Record<'_>) {
        _ = self.0.send(record.args().to_string());
    }

    fn flush(&self) {}
}

fn warnings() -> mpsc::Receiver<String> {
    let (send, warnings) = mpsc::channel();
    log::set_logger(Box::leak(Box::new(Warnings(send)))).unwrap();
    log::set_max_level(LevelFilter::Warn);
    warnings
}

#[test]
fn a_stalled_body_is_reported_once_with_what_waits_for_it() {
    in_children(1, |_| {
        let (warnings, s) =
            (warnings(), scheduler(|options| options.stall_timeout = Some(TIMEOUT)));
        let (var, batch, (_open, opened)) = (s.var(()), s.batch(), mpsc::channel::<()>());
        batch.op("stuck", var.write()).blocking().push(move |_, _| Ok(_ = opened.recv())).unwrap();
        batch.op("next", var.read()).push(|_, _| Ok(())).unwrap();
        batch.push().unwrap();
        let report = warnings.recv().unwrap();
        for part in [r#""stuck" has run"#, "opweave-op-0", r#""next" waits for "stuck""#, "cap"] {
            assert!(report.contains(part), "{report}");
        }
        assert_eq!(warnings.recv_timeout(10 * TIMEOUT).ok(), None);
    });
}

#[test]
fn each_later_stall_is_reported_too_be_it_a_token_or_a_compute_body() {
    in_children(1, |_| {
        let (warnings, s) =
            (warnings(), scheduler(|options| options.stall_timeout = Some(TIMEOUT)));
        let (send, token) = mpsc::channel();
        s.op("later", ())
            .push(move |context, ()| Ok(_ = send.send(context.finish_later())))
            .unwrap();
        assert!(warnings.recv().unwrap().contains(r#""later""#));
        token.recv().unwrap().finish(Ok(()));
        assert_eq!(warnings.recv_timeout(10 * TIMEOUT).ok(), None);
        let _open = gate(s.op("busy", ()));
        let report = warnings.recv().unwrap();
        assert!(
            report.contains(r#""busy" has run"#) && report.contains("opweave-cpu-"),
            "{report}"
        );
    });
}

#[test]
fn nothing_is_reported_before_the_timeout_or_without_one() {
    in_children(3, |run| {
        let timeout = [None, Some(Duration::ZERO), Some(Duration::from_secs(3600))][run];
        let (warnings, s) = (warnings(), scheduler(|options| options.stall_timeout = timeout));
        let _open = gate(s.op("stuck", ()).blocking());
        assert_eq!(warnings.recv_timeout(5 * TIMEOUT).ok(), None);
    });
}
