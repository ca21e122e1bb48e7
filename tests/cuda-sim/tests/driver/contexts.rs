//! Initialisation, the device, and the life of the primary context.

use std::ffi::CStr;

use opweave_cuda_sim::*;

use crate::gpu::{Gpu, in_own_process, ok, output};

#[test]
fn calls_fail_before_init() {
    in_own_process(|| {
        assert_eq!(cuCtxSynchronize(), Status::NotInitialized);
        assert_eq!(cuInit(1), Status::InvalidValue);
        assert_eq!(cuCtxSetCurrent(0), Status::NotInitialized);
        ok(cuInit(0));
        assert_eq!(cuCtxSynchronize(), Status::InvalidContext);
    });
}

#[test]
fn the_devices_describe_themselves() {
    let _gpu = Gpu::new();
    let mut name = [1_u8; 8];
    // SAFETY: each pointer is null or a valid place of the stated size.
    unsafe {
        assert_eq!(output(|out| cuDeviceGetCount(out)), 2);
        assert_eq!(cuDeviceGet(&mut 0, 2), Status::InvalidDevice);
        assert_eq!(cuDeviceGetCount(std::ptr::null_mut()), Status::InvalidValue);
        ok(cuDeviceGetName(name.as_mut_ptr().cast(), 8, 0));
        let values =
            [1, 4, 6, 8, 10, 16, 75].map(|id| output(|out| cuDeviceGetAttribute(out, id, 0)));
        assert_eq!(values, [1024, 64, 65535, 49152, 32, 132, 8]);
        assert_eq!(cuDeviceGetAttribute(&mut 0, 9999, 0), Status::InvalidValue);
    }
    assert_eq!(&name, b"opweave\0");
}

#[test]
fn a_context_is_current_only_where_it_was_set() {
    let gpu = Gpu::new();
    let (context, buffer) = (gpu.context, gpu.allocate(1));
    let worker = std::thread::spawn(move || {
        // SAFETY: `output` passes a valid place.
        assert_eq!(output(|out| unsafe { cuCtxGetCurrent(out) }), 0);
        assert_eq!(cuMemFree_v2(buffer), Status::InvalidContext);
        ok(cuCtxSetCurrent(context));
        ok(cuMemFree_v2(buffer));
    });
    worker.join().unwrap();
    ok(cuCtxSetCurrent(0));
    assert_eq!(cuCtxSynchronize(), Status::InvalidContext);
}

#[test]
fn the_last_release_destroys_everything() {
    let gpu = Gpu::new();
    // SAFETY: `output` passes a valid place.
    let retain = || output(|out| unsafe { cuDevicePrimaryCtxRetain(out, 0) });
    let (stream, buffer) = (gpu.stream(), gpu.allocate(1));
    assert_eq!(retain(), gpu.context);
    ok(cuDevicePrimaryCtxRelease_v2(0));
    ok(cuStreamSynchronize(stream));

    ok(cuDevicePrimaryCtxRelease_v2(0));
    assert_eq!(cuStreamSynchronize(stream), Status::ContextIsDestroyed);
    assert_eq!(cuDevicePrimaryCtxRelease_v2(0), Status::InvalidContext);

    retain();
    assert_eq!(cuStreamSynchronize(stream), Status::InvalidHandle);
    assert_eq!(cuMemFree_v2(buffer), Status::InvalidValue);
}

#[test]
fn result_codes_have_names() {
    // SAFETY: the places are valid, and a name that was returned is terminated and static.
    unsafe {
        let mut text = output(|out| cuGetErrorName(700, out));
        assert_eq!(CStr::from_ptr(text), c"CUDA_ERROR_ILLEGAL_ADDRESS");
        assert_eq!(cuGetErrorString(12345, &raw mut text), Status::InvalidValue);
        assert!(text.is_null());
    }
}
