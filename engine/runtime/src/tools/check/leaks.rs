//! Whether the same call, made again and again, takes more and more memory.

use std::process;
use std::time::{Duration, Instant};

use super::bench::Feeding;
use super::cases::Case;
use super::review::Review;
use crate::operator::isolation::resident::kilobytes;

/// Memory must grow in each of these, which no cache or new thread makes it do.
const ROUNDS: usize = 6;
/// A round ends at the first of these.
const MOST_CALLS: usize = 256;
const MOST_TIME: Duration = Duration::from_millis(100);
const MOST_GROWTH: usize = 16 << 20;

pub(super) fn look(review: &mut Review<'_>) {
    let size = |case: &&Case| case.tensors().map(|input| input.len()).sum::<usize>();
    for case in review.cases.first().into_iter().chain(review.cases.iter().max_by_key(size)) {
        let rounds: Option<Vec<_>> = round(review, case).and_then(|_| {
            (0..ROUNDS).map(|_| round(review, case).filter(|&growth| growth > 0)).collect()
        });
        let Some(mut rounds) = rounds else { continue };
        rounds.sort_unstable();
        let amount = format!("about {} KiB", (rounds[ROUNDS / 2] + 512) >> 10);
        if rounds[0] >= 512 {
            return match review.has_ordered_state() {
                true => review.tell(false, case, format!("it keeps {amount} more with each call")),
                false => review.tell(true, case, format!("it leaks {amount} in each call")),
            };
        }
    }
}

/// Returns the growth in bytes for each call.
fn round(review: &mut Review<'_>, case: &Case) -> Option<usize> {
    let (start, before, mut calls, mut growth) = (Instant::now(), allocated(review)?, 0, 0);
    while calls == 0 || (calls < MOST_CALLS && start.elapsed() < MOST_TIME && growth < MOST_GROWTH)
    {
        review.try_call(case, Feeding::Again)?.ok()?;
        (calls, growth) = (calls + 1, allocated(review)?.saturating_sub(before));
    }
    Some(growth / calls)
}

/// The private memory of the plugin's process, with what has never been touched.
fn allocated(review: &Review<'_>) -> Option<usize> {
    let workers = review.bench.operator.plugin.supervisor.as_ref().map(|it| it.pids());
    let processes = workers.unwrap_or(vec![process::id()]);
    processes.into_iter().map(|pid| kilobytes(pid, "status", "VmData:")).sum()
}
