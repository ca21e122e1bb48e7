//! The C boundary.
//!
//! Every exported function runs inside [`guard`], so no panic leaves it. Their safety contract is
//! the driver API's: each pointer is null or valid for what the call is documented to do with it.

#![allow(clippy::missing_safety_doc, reason = "one contract covers every call; see above")]

pub(crate) mod context;
pub(crate) mod copy;
pub(crate) mod device;
pub(crate) mod event;
pub(crate) mod graph;
pub(crate) mod launch;
pub(crate) mod memory;
pub(crate) mod module;
pub(crate) mod stream;
pub(crate) mod text;

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::context::{Context, Driver};
use crate::status::{Result, Status, explain, panicked};

/// A `CUcontext`, `CUstream`, `CUevent`, `CUmodule` or `CUfunction`: pointer-sized and opaque.
pub type Handle = usize;

thread_local! {
    /// The device whose primary context is current on this thread.
    static CURRENT: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Turns an error or a panic into a status, and explains it.
fn guard(call: &str, body: impl FnOnce() -> Result) -> Status {
    let outcome = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|_| Err(panicked()));
    let Err(error) = outcome else { return Status::Success };
    explain(call, &error);
    error.status
}

/// Runs a call that needs `cuInit`.
fn with_driver(call: &str, body: impl FnOnce(&mut Driver) -> Result) -> Status {
    guard(call, || body(&mut *Driver::lock()?))
}

/// Runs a call that needs a current context which has not faulted.
fn with_context(call: &str, body: impl FnOnce(Context) -> Result) -> Status {
    guard(call, || {
        let driver = Driver::lock()?;
        let missing = || Status::InvalidContext.because("no context is current on this thread");
        body(Context::enter(driver, CURRENT.get().ok_or_else(missing)?)?)
    })
}

/// Refuses a `what` that belongs to another device than the `expected` one.
fn require_device(what: &str, device: usize, expected: usize) -> Result {
    let detail = || format!("the {what} is of device {device}, not of device {expected}");
    if device == expected { Ok(()) } else { Err(Status::InvalidHandle.because(detail())) }
}

fn require(condition: bool, otherwise: &str) -> Result {
    if condition { Ok(()) } else { Err(Status::InvalidValue.because(otherwise)) }
}

/// Stores what `value` makes in an output argument. If that is null, nothing is made.
///
/// # Safety
/// `out` is null or valid for a write.
unsafe fn put<T>(out: *mut T, value: impl FnOnce() -> Result<T>) -> Result {
    require(!out.is_null(), "an output pointer is null")?;
    let value = value()?;
    // SAFETY: `out` is not null, so the caller vouches for it.
    unsafe { out.write(value) };
    Ok(())
}

/// Writes as much of `text` as fits before a terminator, and returns how much that was.
///
/// # Safety
/// `out` is valid for writing `capacity` bytes, and `capacity` is not zero.
unsafe fn put_text(out: *mut u8, capacity: usize, text: &str) -> usize {
    let len = text.len().min(capacity - 1);
    // SAFETY: `len + 1` is at most `capacity`, and `text` is ours, so the two do not overlap.
    unsafe {
        out.copy_from_nonoverlapping(text.as_ptr(), len);
        out.add(len).write(0);
    }
    len
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status() {
        assert_eq!(guard("test", || panic!("planted")), Status::Unknown);
    }
}
