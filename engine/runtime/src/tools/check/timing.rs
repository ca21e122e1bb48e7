//! The checks that depend on threads and clocks.

use std::sync::{Arc, Barrier, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use super::bench::{Bench, Feeding, named};
use super::cases::Case;
use crate::base::{Error, Result};
use crate::operator::host::{Caller, Kernel, Known, RunSettings};

const THREADS: usize = 4;
/// Each thread makes this many calls, unless the time is up first.
const ROUNDS: usize = 50;
const TIME_FOR_ROUNDS: Duration = Duration::from_millis(200);

/// Whether calls that overlap, with two different inputs, give what they give one by one.
pub(super) fn survives_overlap(bench: &Bench, case: &Case) -> Result<bool> {
    let predictor = bench.plan(case, &case.call.inputs, Feeding::Plain)?;
    let run = |case: &Case| predictor.run(named(&case.call.inputs));
    let cases = [case.clone(), case.reversed()?];
    let serial: Vec<_> = cases.iter().filter_map(|case| Some((case, run(case).ok()?))).collect();
    let (start, end) = (Barrier::new(THREADS), Instant::now() + TIME_FOR_ROUNDS);
    let calls = |first: usize| {
        start.wait();
        let turns = serial.iter().cycle().skip(first).take(ROUNDS).enumerate();
        let mut turns = turns.take_while(|&(round, _)| round == 0 || Instant::now() < end);
        turns.all(|(_, (case, expected))| run(case).is_ok_and(|outputs| outputs == *expected))
    };
    Ok(thread::scope(|scope| {
        let threads: Vec<_> = (0..THREADS).map(|first| scope.spawn(move || calls(first))).collect();
        threads.into_iter().all(|thread| thread.join().unwrap_or(false))
    }))
}

/// The least share of a call's time that its kernel spends off the processor by its own doing.
pub(super) fn time_off_processor(bench: &Bench, case: &Case) -> Result<f64> {
    let settings = Arc::new(bench.engine.predictor_settings(Some(1))?);
    let known: Vec<_> =
        case.call.inputs.iter().map(|input| input.as_ref().map(Known::like)).collect();
    let known: Vec<_> = known.iter().map(Option::as_ref).collect();
    let kernel = Arc::new(Kernel::create(&bench.spec(case)?, &settings, &known, None, None)?.0);
    let states = kernel.new_states();
    let caller =
        Caller { states: states.as_ref(), ..Caller::new(&settings, RunSettings::default(), None) };
    let measure = |least: f64, _| {
        let (inputs, (done, result)) = (bench.copies(case)?.into(), mpsc::channel());
        let (start, before) = (Instant::now(), usage());
        kernel.call_then(inputs, caller, move |outputs| _ = done.send(outputs));
        let (after, elapsed) = (usage(), start.elapsed());
        result.recv_timeout(bench.patience).map_err(Error::invalid)??;
        // A thread that was only pushed aside has not given up the processor itself.
        let share = 1.0 - (after.0 - before.0).div_duration_f64(elapsed);
        Ok(least.min(if after.1 > before.1 { share } else { 0.0 }))
    };
    (0..3).try_fold(1.0, measure)
}

/// This thread's time on the processor, and how often it has left it to wait.
fn usage() -> (Duration, libc::c_long) {
    // SAFETY: zeros are valid for both structs, and the calls only write to them.
    let (time, usage) = unsafe {
        let (mut time, mut usage) = (std::mem::zeroed::<libc::timespec>(), std::mem::zeroed());
        libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time);
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        (time, usage)
    };
    (Duration::new(time.tv_sec as u64, time.tv_nsec as u32), usage.ru_nvcsw)
}
