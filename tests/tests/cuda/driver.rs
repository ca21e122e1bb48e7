//! The driver's own calls, as an embedder or the author of a raw-stream plugin would make them.

#![allow(non_snake_case)]

use std::ffi::{CStr, CString, c_char, c_void};
use std::{mem, ptr};

pub(crate) type Handle = *mut c_void;

/// The driver's own function, past any that this program defines.
pub(crate) fn real(name: &str) -> Handle {
    opweave_tests::gpu();
    let name = CString::new(name).unwrap();
    // SAFETY: a terminated name.
    let function = unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) };
    assert!(!function.is_null(), "the driver has no {name:?}");
    function
}

macro_rules! functions {
    ($($(#[$safety:ident])? $name:ident($($parameter:ident: $type:ty),*);)*) => {$(
        pub(crate) $($safety)? fn $name($($parameter: $type),*) -> i32 {
            type Function = unsafe extern "C" fn($($type),*) -> i32;
            // SAFETY: the driver's function of this name has this type.
            unsafe { mem::transmute::<Handle, Function>(real(stringify!($name)))($($parameter),*) }
        }
    )*};
}

functions! {
    cuInit(flags: u32);
    cuDeviceGetCount(count: &mut i32);
    cuDeviceGetName(name: &mut [c_char; 256], len: i32, device: i32);
    cuDevicePrimaryCtxRetain(context: &mut Handle, device: i32);
    cuCtxGetCurrent(context: &mut Handle);
    cuMemGetInfo_v2(free: &mut usize, total: &mut usize);
    cuMemAlloc_v2(address: &mut u64, bytes: usize);
    cuStreamCreate(stream: &mut Handle, flags: u32);
    #[unsafe] cuMemFree_v2(address: u64);
    #[unsafe] cuMemsetD32Async(address: u64, value: u32, count: usize, stream: Handle);
    #[unsafe] cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: Handle);
    #[unsafe] cuMemcpyDtoHAsync_v2(to: Handle, from: u64, bytes: usize, stream: Handle);
    #[unsafe] cuStreamQuery(stream: Handle);
    #[unsafe] cuStreamSynchronize(stream: Handle);
    #[unsafe] cuCtxSetCurrent(context: Handle);
}

pub(crate) const NOT_READY: i32 = 600;

pub(crate) fn devices() -> i32 {
    let mut count = 0;
    assert_eq!([cuInit(0), cuDeviceGetCount(&mut count)], [0; 2]);
    count
}

pub(crate) fn is_simulated() -> bool {
    let mut name = [0; 256];
    assert_eq!([cuInit(0), cuDeviceGetName(&mut name, 255, 0)], [0; 2]);
    let name = name.map(|letter| letter as u8);
    CStr::from_bytes_until_nul(&name).unwrap().to_string_lossy().to_lowercase().contains("simul")
}

/// Makes a device's primary context current for good, and returns its address.
pub(crate) fn enter(device: i32) -> usize {
    let mut context = ptr::null_mut();
    assert_eq!([cuInit(0), cuDevicePrimaryCtxRetain(&mut context, device)], [0; 2]);
    // SAFETY: it has just been retained.
    assert_eq!(unsafe { cuCtxSetCurrent(context) }, 0);
    context.addr()
}

pub(crate) fn current() -> usize {
    let mut context = ptr::null_mut();
    assert_eq!(cuCtxGetCurrent(&mut context), 0);
    context.addr()
}

/// The free bytes of the current context's device.
pub(crate) fn free_bytes() -> usize {
    let (mut free, mut total) = (0, 0);
    assert_eq!(cuMemGetInfo_v2(&mut free, &mut total), 0);
    free
}
