//! Timing the calls of a run.

use std::cell::Cell;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use opweave_scheduler::Name;
use parking_lot::Mutex;

use super::recorder::{Recorder, Track};

thread_local! {
    /// The time of the calls that have run inside the one that this thread is in.
    static INNER: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// What a call is recorded as.
#[derive(Clone, Copy)]
pub(crate) struct Label<'a> {
    pub(crate) node: &'a Name,
    pub(crate) operator: &'a Name,
}

/// Where the times of a run's calls go. A run that has none pays one branch for each call.
pub(crate) struct Meter {
    recorder: Option<Arc<Recorder>>,
    /// By operator, and then by node.
    totals: Option<Mutex<HashMap<String, HashMap<String, Total>>>>,
}

/// All calls of one operator under one name.
#[derive(Clone, Default)]
pub(crate) struct Total {
    pub(crate) calls: u64,
    pub(crate) on_host: Duration,
    pub(crate) on_gpu: Duration,
}

impl Meter {
    pub(super) fn tracing(recorder: Arc<Recorder>) -> Self {
        Self { recorder: Some(recorder), totals: None }
    }

    /// One that keeps totals, and traces if `other` does.
    pub(crate) fn adding_up(other: Option<&Self>) -> Self {
        let recorder = other.and_then(|other| other.recorder.clone());
        Self { recorder, totals: Some(Mutex::default()) }
    }

    /// Times a kernel's call on this thread. One that may finish later is counted when it has.
    pub(crate) fn time(&self, label: Label<'_>, finishes_later: bool, call: impl FnOnce()) {
        let (earlier, start) = (INNER.take(), Instant::now());
        call();
        let end = Instant::now();
        let inner = INNER.replace(earlier + (end - start));
        self.trace(Track::this_thread, label, start, end);
        if !finishes_later {
            self.count(label, (end - start).saturating_sub(inner));
        }
    }

    /// A call that may finish later has done so.
    pub(crate) fn finished(&self, label: Label<'_>, start: Instant) {
        let end = Instant::now();
        self.trace(|| Track::Later, label, start, end);
        self.count(label, end - start);
    }

    /// The totals so far, by operator and then by node.
    pub(crate) fn totals(&self) -> HashMap<String, HashMap<String, Total>> {
        self.totals.as_ref().map(|totals| totals.lock().clone()).unwrap_or_default()
    }

    fn trace(&self, track: impl FnOnce() -> Track, label: Label<'_>, start: Instant, end: Instant) {
        if let Some(recorder) = &self.recorder {
            let operator = Some(label.operator.clone());
            recorder.slice(track(), label.node.clone(), operator, start..end);
        }
    }

    fn count(&self, label: Label<'_>, time: Duration) {
        self.change(label, |total| {
            total.calls += 1;
            total.on_host += time;
        });
    }

    fn change(&self, Label { node, operator }: Label<'_>, change: impl FnOnce(&mut Total)) {
        let Some(mut totals) = self.totals.as_ref().map(Mutex::lock) else { return };
        match totals.get_mut(operator.as_str()).and_then(|it| it.get_mut(node.as_str())) {
            Some(total) => change(total),
            None => change(
                totals
                    .entry(operator.to_string())
                    .or_default()
                    .entry(node.to_string())
                    .or_default(),
            ),
        }
    }
}

/// A call or a copy on a GPU's stream. It outlives the call, so it must not hold the kernel.
pub(crate) struct GpuWork {
    meter: Arc<Meter>,
    name: Name,
    operator: Option<Name>,
}

#[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "no work gets to a GPU"))]
impl GpuWork {
    pub(crate) fn call(meter: &Arc<Meter>, label: Label<'_>) -> Self {
        let operator = Some(label.operator.clone());
        Self { meter: meter.clone(), name: label.node.clone(), operator }
    }

    pub(crate) fn copy(meter: &Arc<Meter>) -> Self {
        Self { meter: meter.clone(), name: "copy".into(), operator: None }
    }

    /// The work, or a part of it, had the stream for this time.
    pub(crate) fn ran(&self, stream: &Name, time: Range<Instant>) {
        if let Some(operator) = &self.operator {
            let label = Label { node: &self.name, operator };
            self.meter.change(label, |total| total.on_gpu += time.end - time.start);
        }
        if let Some(recorder) = &self.meter.recorder {
            let track = Track::Named(stream.clone());
            recorder.slice(track, self.name.clone(), self.operator.clone(), time);
        }
    }

    pub(crate) fn went_untimed(&self) {
        self.meter.recorder.iter().for_each(|recorder| recorder.count_dropped());
    }
}
