//! Operators that go wrong on a negative input, for trying out isolation and time-outs.

use std::{hint, process, ptr};

use opweave_plugin::{Attributes, Call, Example, In, Out, Result, ensure, operator};

#[derive(Attributes)]
struct Ending {
    /// `segv`, `abort` or `exit`.
    #[attr(default = "segv")]
    how: String,
}

fn is_guilty(x: &In<f32>) -> bool {
    x.first().is_some_and(|&first| first < 0.0)
}

fn innocent() -> Example {
    Example::new().input([1.0_f32, 2.0]).output([1.0_f32, 2.0])
}

/// Returns its input, unless the first element is negative: then it ends its process.
#[operator(domain = "probe", pure, example = innocent())]
pub(crate) fn crash(Ending { how }: &Ending, call: &Call, x: In<f32>, _y: Out<f32>) -> Result<()> {
    let is_known = ["segv", "abort", "exit"].contains(&&**how);
    ensure!(is_known, "`how` must be segv, abort or exit, not {how:?}");
    match &**how {
        _ if !is_guilty(&x) => {}
        "abort" => process::abort(),
        "exit" => process::exit(3),
        // SAFETY: it is not sound, on purpose. Nothing is mapped there, so the process ends.
        _ => unsafe { ptr::without_provenance_mut::<u8>(1).write_volatile(0) },
    }
    call.forward(0, 0)
}

/// Returns its input, unless the first element is negative: then it spins for ever, and ignores a
/// cancellation.
#[operator(domain = "probe", pure, example = innocent())]
pub(crate) fn hang(call: &Call, x: In<f32>, _y: Out<f32>) -> Result<()> {
    while hint::black_box(is_guilty(&x)) {}
    call.forward(0, 0)
}
