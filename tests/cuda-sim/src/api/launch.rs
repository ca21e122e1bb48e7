//! Enqueueing a kernel. Its arguments are read during the call.

use std::ffi::c_void;
use std::sync::Arc;

use super::{Handle, require, require_device, with_context};
use crate::context::Work;
use crate::exec::Launch;
use crate::ptx::Kernel;
use crate::status::{Result, Status};

/// # Safety
/// `arguments` is null or has a pointer for each parameter, null or to a value of its size.
pub(super) unsafe fn read_arguments(
    kernel: &Kernel,
    arguments: *const *mut c_void,
) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(kernel.params.size());
    for (index, range) in kernel.params.variables.iter().enumerate() {
        require(!arguments.is_null(), "the kernel has parameters, but the arguments are null")?;
        // SAFETY: the array is not null, so it has an element for this parameter.
        let argument = unsafe { arguments.add(index).read() };
        require(!argument.is_null(), "an argument is null")?;
        // SAFETY: the pointer is not null, so it points to as many bytes as the parameter has.
        bytes.extend(unsafe { std::slice::from_raw_parts(argument.cast::<u8>(), range.len()) });
    }
    Ok(bytes)
}

/// Enqueues a kernel, if the launch is within the limits. `extra` must be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuLaunchKernel(
    function: Handle,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    shared_bytes: u32,
    stream: Handle,
    arguments: *const *mut c_void,
    extra: *const *mut c_void,
) -> Status {
    with_context("cuLaunchKernel", |mut context| {
        let kernel = Arc::clone(context.primary().functions.get(function)?);
        let (stream, device) = context.stream(stream)?;
        require_device("stream", device, context.device)?;
        if !extra.is_null() {
            return Err(Status::NotSupported.because("arguments in `extra` are not simulated"));
        }
        let launch = Launch {
            // SAFETY: the caller passes the arguments that the kernel declares.
            arguments: unsafe { read_arguments(&kernel, arguments) }?,
            kernel,
            grid: [grid_x, grid_y, grid_z],
            block: [block_x, block_y, block_z],
            dynamic_shared: shared_bytes as usize,
        };
        launch.check_limits()?;
        context.enqueue(stream, Work::Launch(launch));
        Ok(())
    })
}
