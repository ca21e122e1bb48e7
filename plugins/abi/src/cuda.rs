//! The `opweave.cuda` extension, through which a plugin uses a GPU without linking CUDA.

use core::ffi::c_void;

use crate::{Block, Call, Node, Status, Str};

/// The name of the extension whose table is [`Cuda`].
pub const CUDA_EXTENSION: &str = "opweave.cuda";

/// A launch of a kernel from PTX text.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Launch {
    /// The size of this struct.
    pub size: u64,
    /// The module. The host compiles it once and knows it by its address, so it must stay
    /// unchanged for as long as the process lives.
    pub ptx: Str,
    /// The name of the entry function.
    pub entry: Str,
    /// Blocks in x, y and z. If any is 0, nothing is launched.
    pub grid: [u32; 3],
    /// Threads of a block in x, y and z.
    pub block: [u32; 3],
    /// Bytes of dynamic shared memory.
    pub shared_bytes: u64,
    /// The bytes of each of the entry function's parameters.
    pub params: *const Str,
    /// How many.
    pub num_params: u64,
}

/// The table of the extension `opweave.cuda`, for CUDA kernels. A host built without CUDA has none.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Cuda {
    /// The size of this struct.
    pub size: u64,
    /// Stores the `CUstream` on which the inputs are ready and all work must be enqueued. The host
    /// owns it; use it only during this call.
    pub stream: unsafe extern "C" fn(call: *mut Call, stream: *mut *mut c_void) -> *mut Status,
    /// Enqueues a kernel on the call's stream, with a copy of the parameters.
    pub launch: unsafe extern "C" fn(call: *mut Call, launch: *const Launch) -> *mut Status,
    /// Waits for the call's stream and copies device memory to the host. This blocks.
    pub read_back: unsafe extern "C" fn(
        call: *mut Call,
        to: *mut c_void,
        from: *const c_void,
        bytes: u64,
    ) -> *mut Status,
    /// In `create`: copies bytes to device memory that lives until `block_free`.
    pub block_upload: unsafe extern "C" fn(
        node: *mut Node,
        bytes: Str,
        block: *mut *mut Block,
        data: *mut *mut c_void,
    ) -> *mut Status,
    /// Since 1.1, in `create`: the compute capability of the GPU, such as 90 for 9.0, or 0 for none.
    pub compute_capability: unsafe extern "C" fn(node: *mut Node) -> u32,
    /// Since 1.1, in `create`: how many multiprocessors that GPU has.
    pub multiprocessors: unsafe extern "C" fn(node: *mut Node) -> u32,
}
