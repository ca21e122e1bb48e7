//! The whole scheduler under shuttle, in seeded samples of its schedules.

mod growth;
mod limits;
mod nesting;
mod pressure;
mod release;
mod shutdown;
mod waking;

use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Config, FailurePersistence, MaxSteps, Runner};

use super::{Latch, options, scheduler};
use crate::sync::thread;
use crate::{Context, Result};

/// How many schedules each of the three strategies tries, unless `MODEL_CHECK_SCHEDULES` is set.
const SCHEDULES: usize = 2000;
const SEED: u64 = 1;

/// Runs `scenario` under uniformly random schedules, and under those that favour some threads and
/// change their mind two or five times.
fn explore(scenario: fn() -> Result<()>) {
    let count = std::env::var("MODEL_CHECK_SCHEDULES")
        .map_or(SCHEDULES, |count| count.parse().expect("MODEL_CHECK_SCHEDULES is a number"));
    let mut config = Config::new();
    config.max_steps = MaxSteps::FailAfter(100_000);
    config.failure_persistence = FailurePersistence::Print;
    config.silence_warnings = true; // that it does not model weak orderings
    let begin = move || thread::begin(move || scenario().unwrap());
    let mut tried =
        Runner::new(RandomScheduler::new_from_seed(SEED, count), config.clone()).run(begin);
    for depth in [3, 6] {
        let strategy = PctScheduler::new_from_seed(SEED, depth, count);
        tried += Runner::new(strategy, config.clone()).run(begin);
    }
    println!("{tried} schedules");
}

/// A body that appends a digit to a number, which so records the order of its writers.
fn append(digit: u32) -> impl FnOnce(&Context<'_>, &mut u32) -> Result<()> {
    move |_, number| {
        let before = *number;
        shuttle::thread::sleep(std::time::Duration::ZERO); // lets an overlapping body in
        *number = before * 10 + digit;
        Ok(())
    }
}
