//! The progress bar, which is drawn only on a terminal.

use std::sync::LazyLock;
use std::time::Duration;

use indicatif::{HumanCount, MultiProgress, ProgressBar, ProgressStyle};
use opweave::JobReport;

use crate::log;

const STEPS: u64 = 10_000;

static SCREEN: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Lets `print` write to standard error above the bar.
pub(crate) fn make_way(print: impl FnOnce()) {
    SCREEN.suspend(print);
}

/// Goes from the screen when it is dropped.
pub(crate) struct Progress(ProgressBar);

impl Progress {
    pub(crate) fn start() -> Self {
        if SCREEN.is_hidden() || !log::shows_notices() {
            return Self(ProgressBar::hidden());
        }
        let bar =
            SCREEN.add(ProgressBar::no_length().with_style(style("{spinner} {msg} in {elapsed}")));
        bar.set_message("0 records");
        bar.enable_steady_tick(Duration::from_millis(200));
        Self(bar)
    }

    /// `fraction` is how much of the data is done, if its size is known.
    pub(crate) fn show(&self, report: &JobReport, fraction: Option<f32>) {
        if self.0.is_hidden() {
            return;
        }
        if let Some(fraction) = fraction {
            let is_first = self.0.length().is_none();
            if is_first {
                self.0.set_length(STEPS);
                self.0.set_style(style("{wide_bar} {percent:>3}%  {msg}, {eta} left"));
            }
            self.0.set_position((fraction * STEPS as f32) as u64);
            // What earlier runs have done says nothing of the pace.
            (is_first && report.resumed > 0).then(|| self.0.reset_eta());
        }
        let [all, bad] = [report.written + report.rejected, report.rejected].map(HumanCount);
        let rejected = if bad.0 > 0 { format!(", {bad} rejected") } else { String::new() };
        self.0.set_message(format!("{all} records{rejected}"));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the templates here are valid")
}
