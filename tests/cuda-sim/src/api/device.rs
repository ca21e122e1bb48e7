//! Initialisation, and questions about the devices.

use std::ffi::c_char;

use super::{guard, put, put_text, require, with_driver};
use crate::context::Driver;
use crate::limits;
use crate::status::{Result, Status};

pub(super) fn check_device(device: i32) -> Result<usize> {
    let known = usize::try_from(device).ok().filter(|&device| device < limits::DEVICES);
    known.ok_or(Status::InvalidDevice.into())
}

fn capacity() -> Result<usize> {
    let Some(text) = std::env::var_os("CUDA_SIM_MEMORY").filter(|text| !text.is_empty()) else {
        return Ok(limits::MEMORY);
    };
    text.to_str().and_then(|text| text.parse().ok()).ok_or_else(|| {
        Status::InvalidValue.because(format!("CUDA_SIM_MEMORY is {text:?}, not a number of bytes"))
    })
}

/// Starts the driver. Further calls change nothing.
#[unsafe(no_mangle)]
pub extern "C" fn cuInit(flags: u32) -> Status {
    guard("cuInit", || {
        require(flags == 0, "the flags must be 0")?;
        capacity().map(Driver::start)
    })
}

/// The CUDA version of the driver. Needs no `cuInit`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuDriverGetVersion(out: *mut i32) -> Status {
    // SAFETY: the caller passes null or a place for the result.
    guard("cuDriverGetVersion", || unsafe { put(out, || Ok(limits::DRIVER_VERSION)) })
}

/// The number of devices.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuDeviceGetCount(out: *mut i32) -> Status {
    // SAFETY: the caller passes null or a place for the result.
    with_driver("cuDeviceGetCount", |_| unsafe { put(out, || Ok(limits::DEVICES as i32)) })
}

/// The device with an ordinal.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuDeviceGet(out: *mut i32, ordinal: i32) -> Status {
    // SAFETY: the caller passes null or a place for the result.
    with_driver("cuDeviceGet", |_| unsafe { put(out, || check_device(ordinal).map(|_| ordinal)) })
}

/// The device's name, cut to fit.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuDeviceGetName(out: *mut c_char, capacity: i32, device: i32) -> Status {
    with_driver("cuDeviceGetName", |_| {
        check_device(device)?;
        require(!out.is_null() && capacity > 0, "there is no room for the name")?;
        // SAFETY: the caller passes a buffer of `capacity` bytes, which is positive.
        unsafe { put_text(out.cast(), capacity as usize, "opweave CUDA simulator") };
        Ok(())
    })
}

/// The size of device memory in bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuDeviceTotalMem_v2(out: *mut usize, device: i32) -> Status {
    with_driver("cuDeviceTotalMem", |driver| {
        check_device(device)?;
        // SAFETY: the caller passes null or a place for the result.
        unsafe { put(out, || Ok(driver.memory.capacity)) }
    })
}

/// A `CUdevice_attribute`. Features that the simulator lacks read as 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuDeviceGetAttribute(
    out: *mut i32,
    attribute: u32,
    device: i32,
) -> Status {
    with_driver("cuDeviceGetAttribute", |_| {
        let device = check_device(device)?;
        // SAFETY: the caller passes null or a place for the result.
        unsafe { put(out, || value_of(attribute, device).map(|value| value as i32)) }
    })
}

fn value_of(attribute: u32, device: usize) -> Result<u32> {
    Ok(match attribute {
        1 | 39 => limits::BLOCK_THREADS, // per block, per multiprocessor
        2..=4 => limits::BLOCK[attribute as usize - 2],
        5..=7 => limits::GRID[attribute as usize - 5],
        8 => limits::SHARED_BYTES as u32,
        81 | 97 => limits::MOST_SHARED_BYTES as u32, // per multiprocessor, opted in
        9 => 64 << 10,                               // constant memory
        10 => limits::WARP as u32,
        12 | 82 => 64 << 10, // registers per block, per multiprocessor
        16 => limits::MULTIPROCESSORS,
        40 => 2,                     // copy engines
        15 | 19 | 31 | 41 | 78 => 1, // overlap, mapping, concurrency, unified addresses, priorities
        75 => limits::COMPUTE_CAPABILITY[device] / 10,
        76 => limits::COMPUTE_CAPABILITY[device] % 10,
        106 => 16, // blocks per multiprocessor
        _ if (1..120).contains(&attribute) => 0,
        _ => return Err(Status::InvalidValue.because(format!("no attribute {attribute}"))),
    })
}
