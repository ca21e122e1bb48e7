//! The driver's functions, which are looked up when they are first called.
//!
//! Nothing links the driver, so a program starts where there is none. Each declaration is checked
//! against cust's. The result is an integer, since newer drivers return codes that cust's enum lacks.

#![allow(non_snake_case, clippy::too_many_arguments, reason = "they are the driver's")]

use std::ffi::{CStr, c_char, c_void};
use std::mem;
use std::sync::OnceLock;

use cust::sys::CUresult;
pub(super) use cust::sys::{
    CUDA_KERNEL_NODE_PARAMS, CUcontext, CUdevice_attribute, CUevent, CUevent_flags, CUfunction,
    CUfunction_attribute, CUgraph, CUgraphExec, CUgraphNode, CUjit_option, CUmodule, CUstream,
    CUstream_flags,
};

use crate::base::{Error, ErrorKind, Result};

/// A `CUresult`.
pub(super) type Code = i32;

pub(super) const SUCCESS: Code = CUresult::CUDA_SUCCESS as Code;
pub(super) const OUT_OF_MEMORY: Code = CUresult::CUDA_ERROR_OUT_OF_MEMORY as Code;
pub(super) const NOT_READY: Code = CUresult::CUDA_ERROR_NOT_READY as Code;

/// Opens the driver for the rest of the process's life.
pub(super) fn load() -> Result<()> {
    // SAFETY: a terminated name, of a library that is made to be loaded. An error's text is
    // terminated, and lasts until this thread's next such call.
    unsafe {
        if !libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL).is_null() {
            return Ok(());
        }
        let why = libc::dlerror().as_ref().map_or(c"", |text| CStr::from_ptr(text));
        let message = format!(
            "no NVIDIA driver was found ({}); install one, or give the container a GPU",
            why.to_string_lossy()
        );
        Err(Error::new(ErrorKind::Device, message))
    }
}

/// Looks in the whole process, so that a preloaded library can wrap a function, as if it were linked.
fn find(terminated_name: &str) -> usize {
    // SAFETY: it is terminated.
    unsafe { libc::dlsym(libc::RTLD_DEFAULT, terminated_name.as_ptr().cast()) }.expose_provenance()
}

macro_rules! functions {
    ($($name:ident($($parameter:ident: $type:ty),*);)*) => {$(
        const _: unsafe extern "C" fn($($type),*) -> CUresult = cust::sys::$name;

        #[inline]
        pub(super) unsafe fn $name($($parameter: $type),*) -> Code {
            type Function = unsafe extern "C" fn($($type),*) -> Code;
            static ADDRESS: OnceLock<usize> = OnceLock::new();
            let address = *ADDRESS.get_or_init(|| find(concat!(stringify!($name), "\0")));
            let address = std::ptr::with_exposed_provenance::<c_void>(address);
            // SAFETY: it is null or has this type, and the caller keeps the driver's rules.
            unsafe {
                match mem::transmute::<*const c_void, Option<Function>>(address) {
                    Some(function) => function($($parameter),*),
                    None => CUresult::CUDA_ERROR_NOT_FOUND as Code,
                }
            }
        }
    )*};
}

functions! {
    cuInit(flags: u32);
    cuDriverGetVersion(version: *mut i32);
    cuDeviceGetCount(count: *mut i32);
    cuDeviceGet(device: *mut i32, ordinal: i32);
    cuDeviceGetAttribute(value: *mut i32, attribute: CUdevice_attribute, device: i32);
    cuDeviceTotalMem_v2(bytes: *mut usize, device: i32);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: i32);
    cuDevicePrimaryCtxRelease_v2(device: i32);

    cuCtxGetCurrent(context: *mut CUcontext);
    cuCtxSetCurrent(context: CUcontext);
    cuCtxPushCurrent_v2(context: CUcontext);
    cuCtxPopCurrent_v2(context: *mut CUcontext);
    cuCtxSynchronize();

    cuStreamCreate(stream: *mut CUstream, flags: u32);
    cuStreamDestroy_v2(stream: CUstream);
    cuStreamQuery(stream: CUstream);
    cuStreamSynchronize(stream: CUstream);
    cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: u32);

    cuEventCreate(event: *mut CUevent, flags: u32);
    cuEventDestroy_v2(event: CUevent);
    cuEventElapsedTime(milliseconds: *mut f32, start: CUevent, end: CUevent);
    cuEventRecord(event: CUevent, stream: CUstream);
    cuEventSynchronize(event: CUevent);

    cuMemAlloc_v2(address: *mut u64, bytes: usize);
    cuMemAllocHost_v2(address: *mut *mut c_void, bytes: usize);
    cuMemFree_v2(address: u64);
    cuMemFreeHost(address: *mut c_void);
    cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: CUstream);
    cuMemcpyDtoHAsync_v2(to: *mut c_void, from: u64, bytes: usize, stream: CUstream);
    cuMemcpyHtoDAsync_v2(to: u64, from: *const c_void, bytes: usize, stream: CUstream);
    cuMemcpyPeerAsync(
        to: u64, to_context: CUcontext, from: u64, from_context: CUcontext, bytes: usize,
        stream: CUstream
    );

    cuModuleLoadDataEx(
        module: *mut CUmodule, image: *const c_void, count: u32, options: *mut CUjit_option,
        values: *mut *mut c_void
    );
    cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    cuModuleUnload(module: CUmodule);
    cuFuncSetAttribute(function: CUfunction, attribute: CUfunction_attribute, value: i32);
    cuLaunchKernel(
        function: CUfunction, x: u32, y: u32, z: u32, u: u32, v: u32, w: u32, shared_bytes: u32,
        stream: CUstream, parameters: *mut *mut c_void, extra: *mut *mut c_void
    );

    cuGraphCreate(graph: *mut CUgraph, flags: u32);
    cuGraphAddKernelNode(
        node: *mut CUgraphNode, graph: CUgraph, after: *const CUgraphNode, count: usize,
        launch: *const CUDA_KERNEL_NODE_PARAMS
    );
    cuGraphDestroy(graph: CUgraph);
    cuGraphInstantiateWithFlags(ready: *mut CUgraphExec, graph: CUgraph, flags: u64);
    cuGraphLaunch(ready: CUgraphExec, stream: CUstream);
    cuGraphExecDestroy(ready: CUgraphExec);
}

/// The driver's words for a code.
pub(super) fn describe(code: Code) -> String {
    // cust's declaration takes its enum.
    type Function = unsafe extern "C" fn(Code, *mut *const c_char) -> Code;
    let address = std::ptr::with_exposed_provenance::<c_void>(find("cuGetErrorString\0"));
    let mut text = std::ptr::null();
    // SAFETY: it is null or has this type, and stores null or a static, terminated string.
    unsafe {
        mem::transmute::<*const c_void, Option<Function>>(address).map(|it| it(code, &mut text));
        text.as_ref().map_or(c"unknown", |text| CStr::from_ptr(text)).to_string_lossy().into()
    }
}
