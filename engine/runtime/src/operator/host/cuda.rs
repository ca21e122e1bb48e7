//! The services of the ABI's `opweave.cuda` extension.

use std::ffi::c_void;
use std::sync::Arc;

use opweave_abi as abi;

use super::node::Planning;
use super::{Frame, blocks, raw, serve};
use crate::base::{Error, Result};
use crate::device::Gpu;

pub(super) static TABLE: abi::Cuda = abi::Cuda {
    size: size_of::<abi::Cuda>() as u64,
    stream,
    launch,
    read_back,
    block_upload,
    compute_capability,
    multiprocessors,
};

fn not_on_gpu() -> Error {
    Error::misuse("CUDA services are for CUDA kernels")
}

/// The call's GPU and stream, for work that a recording would miss.
///
/// # Safety
/// `call` must be live for `'a`.
unsafe fn place<'a>(call: *mut abi::Call) -> Result<(&'a Gpu, usize)> {
    // SAFETY: the caller's promise.
    let frame = unsafe { Frame::of(call) };
    frame.leave_recordings()?;
    Ok((frame.kernel.gpu().ok_or_else(not_on_gpu)?, frame.stream))
}

unsafe extern "C" fn stream(call: *mut abi::Call, raw: *mut *mut c_void) -> *mut abi::Status {
    // SAFETY: the ABI.
    serve(|| unsafe { place(call).map(|(gpu, stream)| raw.write(gpu.raw_stream(stream))) })
}

unsafe extern "C" fn launch(call: *mut abi::Call, launch: *const abi::Launch) -> *mut abi::Status {
    // SAFETY: the ABI.
    serve(|| unsafe {
        let (frame, launch) = (Frame::of(call), raw::sized(launch)?);
        match (frame.kernel.gpu().ok_or_else(not_on_gpu)?, &frame.tape) {
            (_, Some(tape)) => tape.launch(&launch),
            (gpu, None) => gpu.launch(frame.stream, &launch),
        }
    })
}

unsafe extern "C" fn read_back(
    call: *mut abi::Call,
    to: *mut c_void,
    from: *const c_void,
    bytes: u64,
) -> *mut abi::Status {
    // SAFETY: the ABI.
    serve(|| unsafe {
        let (gpu, stream) = place(call)?;
        gpu.read_back(stream, to, from as u64, bytes as usize)
    })
}

unsafe extern "C" fn block_upload(
    node: *mut abi::Node,
    bytes: abi::Str,
    handle: *mut *mut abi::Block,
    data: *mut *mut c_void,
) -> *mut abi::Status {
    // SAFETY: the ABI.
    serve(|| unsafe {
        let gpu = (*node.cast::<Planning<'_>>()).gpu.ok_or_else(not_on_gpu)?;
        blocks::give(Arc::new(gpu.upload_block(bytes.as_bytes())?), handle, data);
        Ok(())
    })
}

unsafe extern "C" fn compute_capability(node: *mut abi::Node) -> u32 {
    // SAFETY: the ABI.
    unsafe { &*node.cast::<Planning<'_>>() }.gpu.map_or(0, |gpu| gpu.abilities.compute_capability)
}

unsafe extern "C" fn multiprocessors(node: *mut abi::Node) -> u32 {
    // SAFETY: the ABI.
    unsafe { &*node.cast::<Planning<'_>>() }.gpu.map_or(0, |gpu| gpu.abilities.multiprocessors)
}
