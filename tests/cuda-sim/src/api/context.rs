//! The devices' primary contexts, and which of them is current on a thread.

use std::cell::RefCell;

use super::device::check_device;
use super::{CURRENT, Handle, put, require, with_context, with_driver};
use crate::limits;
use crate::status::{Result, Status};

thread_local! {
    /// What was current before each push.
    static BELOW: RefCell<Vec<Option<usize>>> = const { RefCell::new(Vec::new()) };
}

/// A primary context keeps its handle across resets.
fn handle_of(device: usize) -> Handle {
    0x100 * (device + 1)
}

pub(super) fn device_of(context: Handle) -> Result<usize> {
    let device = (0..limits::DEVICES).find(|&device| handle_of(device) == context);
    device.ok_or_else(|| Status::InvalidContext.because(format!("{context:#x} is not a context")))
}

/// Retains a device's primary context, without making it current.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuDevicePrimaryCtxRetain(out: *mut Handle, device: i32) -> Status {
    with_driver("cuDevicePrimaryCtxRetain", |driver| {
        let device = check_device(device)?;
        // SAFETY: the caller passes null or a place for the result.
        unsafe { put(out, || Ok(handle_of(device))) }?;
        driver.primaries[device].retained += 1;
        Ok(())
    })
}

/// Releases a device's primary context. The last release destroys all that it holds.
#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxRelease_v2(device: i32) -> Status {
    with_driver("cuDevicePrimaryCtxRelease", |driver| {
        let device = check_device(device)?;
        let retained = &mut driver.primaries[device].retained;
        *retained = retained.checked_sub(1).ok_or(Status::InvalidContext)?;
        if *retained == 0 {
            driver.reset(device);
        }
        Ok(())
    })
}

/// Accepts scheduling hints, which mean nothing here.
#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxSetFlags_v2(device: i32, flags: u32) -> Status {
    with_driver("cuDevicePrimaryCtxSetFlags", |_| {
        check_device(device)?;
        require(flags < 0x20, "unknown flags")
    })
}

/// Makes a context, or with null none, current on this thread.
#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSetCurrent(context: Handle) -> Status {
    with_driver("cuCtxSetCurrent", |_| {
        CURRENT.set((context != 0).then(|| device_of(context)).transpose()?);
        Ok(())
    })
}

/// Makes a context current, and keeps the one that was.
#[unsafe(no_mangle)]
pub extern "C" fn cuCtxPushCurrent_v2(context: Handle) -> Status {
    with_driver("cuCtxPushCurrent", |_| {
        let before = CURRENT.replace(Some(device_of(context)?));
        BELOW.with_borrow_mut(|below| below.push(before));
        Ok(())
    })
}

/// Undoes the last push. The pointer may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuCtxPopCurrent_v2(out: *mut Handle) -> Status {
    with_driver("cuCtxPopCurrent", |_| {
        let popped = CURRENT.get().ok_or(Status::InvalidContext)?;
        CURRENT.set(BELOW.with_borrow_mut(Vec::pop).flatten());
        // SAFETY: the caller passes null or a place for the result.
        if out.is_null() { Ok(()) } else { unsafe { put(out, || Ok(handle_of(popped))) } }
    })
}

/// This thread's context, or null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuCtxGetCurrent(out: *mut Handle) -> Status {
    let current = || Ok(CURRENT.get().map_or(0, handle_of));
    // SAFETY: the caller passes null or a place for the result.
    with_driver("cuCtxGetCurrent", |_| unsafe { put(out, current) })
}

/// The current context's device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuCtxGetDevice(out: *mut i32) -> Status {
    // SAFETY: the caller passes null or a place for the result.
    with_context("cuCtxGetDevice", |context| unsafe { put(out, || Ok(context.device as i32)) })
}

/// The least and the greatest stream priority. Either pointer may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuCtxGetStreamPriorityRange(
    least: *mut i32,
    greatest: *mut i32,
) -> Status {
    with_context("cuCtxGetStreamPriorityRange", |_| {
        [(least, 0), (greatest, limits::GREATEST_PRIORITY)]
            .into_iter()
            .filter(|(out, _)| !out.is_null())
            // SAFETY: the caller passes null or a place for the result.
            .try_for_each(|(out, priority)| unsafe { put(out, || Ok(priority)) })
    })
}

/// Runs all pending work of the current context.
#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSynchronize() -> Status {
    with_context("cuCtxSynchronize", |context| {
        let device = context.device;
        let goal = context.streams.work_of(device, |_| true);
        context.wait(&goal, device).map(drop)
    })
}
