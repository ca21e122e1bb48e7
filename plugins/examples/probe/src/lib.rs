//! Operators that sleep, nest, fail, crash and hang, for trying out settings.
//!
//! None of them promises never to block, so all run on the custom-op pool.

mod faults;
mod timer;

use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::Duration;

use opweave_plugin::{
    Attributes, Call, Completion, DType, Error, ErrorKind, Example, In, Operator, Out, Port,
    Result, export_plugin, operator,
};

use crate::timer::Timer;

export_plugin!("probe", |plugin| {
    let timer = Arc::new(Timer::default());
    let operators = [identity(), sleep(), sleep_async(timer.clone()), nest(), fail(), panic()];
    plugin.on_shutdown(move || timer.stop());
    operators
        .into_iter()
        .chain([faults::crash(), faults::hang()])
        .try_for_each(|operator| plugin.add(operator))
});

/// Returns its input.
#[operator(domain = "probe")]
fn identity(call: &Call, _x: In<f32>, _y: Out<f32>) -> Result<()> {
    call.forward(0, 0)
}

#[derive(Attributes)]
struct Delay {
    /// How many milliseconds to wait.
    ms: u64,
}

fn short_sleep() -> Example {
    Example::new().attr("ms", 1).input([1.0_f32, 2.0]).output([1.0_f32, 2.0])
}

fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "the sleep was cancelled")
}

/// Holds its thread for a while, or until the run is cancelled, and returns its input.
#[operator(domain = "probe", example = short_sleep())]
fn sleep(delay: &Delay, call: &Call, _x: In<f32>, _y: Out<f32>) -> Result<()> {
    let (cancel, wake) = mpsc::channel();
    call.on_cancel(move || _ = cancel.send(()));
    match wake.recv_timeout(Duration::from_millis(delay.ms)) {
        Ok(()) => Err(cancelled()),
        Err(_) => call.forward(0, 0),
    }
}

/// Built by hand, since it captures the timer that the plugin's nodes share.
fn sleep_async(timer: Arc<Timer>) -> Operator {
    Operator::new("probe", "SleepAsync")
        .doc("Returns its input after a while, and holds no thread of the engine meanwhile.")
        .input(Port::new("x").types(&[DType::F32]))
        .output(Port::new("y").types(&[DType::F32]))
        .attrs::<Delay>()
        .example(short_sleep())
        .finishes_later()
        .cpu(move |node| {
            let (timer, delay) = (timer.clone(), Duration::from_millis(Delay::read(node)?.ms));
            Ok(move |call: &Call| {
                let race = Arc::new(Race(Mutex::new(Some(call.finish_later()?))));
                // Weak, or the call would own its own completion, and could never be dropped.
                let rival = Arc::downgrade(&race);
                call.on_cancel(move || {
                    rival.upgrade().inspect(|race| race.finish(|_| Err(cancelled())));
                });
                timer.after(delay, move || race.finish(|call| call.forward(0, 0)))
            })
        })
}

/// A completion for whoever comes first: the timer or the cancellation.
struct Race(Mutex<Option<Completion>>);

impl Race {
    fn finish(&self, finish: impl FnOnce(&Call) -> Result<()>) {
        // Unlocked before finishing, which waits for a cancellation callback that is under way.
        let completion = self.0.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(completion) = completion {
            completion.finish(finish);
        }
    }
}

#[derive(Attributes)]
struct Nesting {
    /// How many levels of calls are below this one.
    depth: u32,
}

/// Calls itself through the engine, `depth` levels deep, and adds 1 at each level.
#[operator(domain = "probe", example = Example::new().attr("depth", 2).input(1_f32).output(3_f32))]
fn nest(nesting: &Nesting, call: &Call, x: In<f32>, y: Out<f32>) -> Result<()> {
    let Some(depth) = nesting.depth.checked_sub(1) else { return call.forward(0, 0) };
    let input = call.value(0)?;
    let inner = call.invoke("probe.Nest").attr("depth", depth).input(&input).start()?.wait()?;
    for (y, inner) in y.alloc(x.dims())?.iter_mut().zip(inner[0].tensor()?.data::<f32>()?) {
        *y = inner + 1.0;
    }
    Ok(())
}

#[derive(Attributes)]
struct Complaint {
    /// What to say.
    #[attr(default = "as requested")]
    message: String,
}

/// Returns an error.
#[operator(domain = "probe", example = Example::new().input(1_f32).fails(ErrorKind::Unavailable))]
fn fail(complaint: &Complaint, _x: In<f32>, _y: Out<f32>) -> Result<()> {
    Err(Error::new(ErrorKind::Unavailable, &complaint.message))
}

/// Panics.
#[operator(domain = "probe", example = Example::new().input(1_f32).fails(ErrorKind::Panic))]
fn panic(complaint: &Complaint, _x: In<f32>, _y: Out<f32>) -> Result<()> {
    panic!("{}", complaint.message)
}
