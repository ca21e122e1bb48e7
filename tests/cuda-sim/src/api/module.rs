//! Loading PTX text, and finding its kernels.

use std::ffi::{CStr, c_char, c_void};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Handle, put, put_text, require, with_context};
use crate::context::{Context, Module};
use crate::status::{Result, Status};
use crate::{limits, ptx};

/// `CU_JIT_INFO_LOG_BUFFER`. Each log's size is the option after it.
const INFO_LOG: u32 = 3;
/// `CU_JIT_ERROR_LOG_BUFFER`.
const ERROR_LOG: u32 = 5;

fn load(context: &mut Context, image: &CStr) -> Result<Handle> {
    let text = image.to_str().map_err(|_| Status::InvalidPtx.because("the image is not text"))?;
    let (device, mut variables) = (context.device, Vec::new());
    let kernels = ptx::compile(text, limits::COMPUTE_CAPABILITY[device], |size, initial| {
        let address = context.memory.allocate(size, device)?;
        variables.push(address);
        let span = context.memory.span(address, size)?;
        let bytes = context.memory.open(span)?;
        bytes.fill(0);
        bytes[..initial.len()].copy_from_slice(initial);
        Ok(address)
    });
    match kernels {
        Ok(kernels) => {
            let functions = kernels
                .into_iter()
                .map(|kernel| {
                    (kernel.name.clone(), context.primary().functions.insert(Arc::new(kernel)))
                })
                .collect();
            Ok(context.primary().modules.insert(Module { functions, variables }))
        }
        Err(error) => {
            variables.into_iter().try_for_each(|address| context.free(address))?;
            Err(error)
        }
    }
}

/// Fills a log, if the options ask for it, and replaces its size by the length written.
///
/// # Safety
/// A log buffer among `values` is null or as long as its size option says.
unsafe fn write_log(options: &[u32], values: &mut [*mut c_void], log: u32, text: &str) {
    let find = |option| options.iter().position(|&given| given == option);
    let (Some(buffer), Some(size)) = (find(log), find(log + 1)) else { return };
    // The size is an `unsigned int` in the place of a pointer.
    let capacity = values[size].addr() as u32 as usize;
    if capacity > 0 && !values[buffer].is_null() {
        // SAFETY: the buffer is not null, so it holds `capacity` bytes, which is not zero.
        let len = unsafe { put_text(values[buffer].cast(), capacity, text) };
        values[size] = std::ptr::without_provenance_mut(len);
    }
}

/// Loads a module from PTX text that ends in a zero byte.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuModuleLoadData(out: *mut Handle, image: *const c_void) -> Status {
    // SAFETY: the caller's pointers are passed on, with no options.
    unsafe { cuModuleLoadDataEx(out, image, 0, std::ptr::null(), std::ptr::null_mut()) }
}

/// Loads a module from PTX text. Of the JIT's options only the logs have an effect.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuModuleLoadDataEx(
    out: *mut Handle,
    image: *const c_void,
    count: u32,
    options: *const u32,
    values: *mut *mut c_void,
) -> Status {
    with_context("cuModuleLoadData", |mut context| {
        require(!image.is_null(), "the image is null")?;
        require(count == 0 || !(options.is_null() || values.is_null()), "the options are null")?;
        // SAFETY: the caller passes terminated text, and null or a place for the result.
        let outcome = unsafe { put(out, || load(&mut context, CStr::from_ptr(image.cast()))) };
        if count > 0 {
            let errors = outcome.as_ref().err().and_then(|error| error.detail.as_deref());
            // SAFETY: the caller passes `count` options and values, and logs of the stated sizes.
            unsafe {
                let options = std::slice::from_raw_parts(options, count as usize);
                let values = std::slice::from_raw_parts_mut(values, count as usize);
                write_log(options, values, INFO_LOG, "");
                write_log(options, values, ERROR_LOG, errors.unwrap_or(""));
            }
        }
        outcome
    })
}

/// Unloads a module, with its functions and variables.
#[unsafe(no_mangle)]
pub extern "C" fn cuModuleUnload(module: Handle) -> Status {
    with_context("cuModuleUnload", |mut context| {
        let module = context.primary().modules.remove(module)?;
        for function in module.functions.into_values() {
            context.primary().functions.remove(function)?;
        }
        module.variables.into_iter().try_for_each(|address| context.free(address))
    })
}

/// Finds a kernel by name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuModuleGetFunction(
    out: *mut Handle,
    module: Handle,
    name: *const c_char,
) -> Status {
    with_context("cuModuleGetFunction", |mut context| {
        let module = context.primary().modules.get(module)?;
        require(!name.is_null(), "the name is null")?;
        // SAFETY: the caller passes a terminated name.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        let function = *module.functions.get(&*name).ok_or(Status::NotFound)?;
        // SAFETY: the caller passes null or a place for the result.
        unsafe { put(out, || Ok(function)) }
    })
}

/// Of a kernel's attributes, only the most dynamic shared memory can be set.
#[unsafe(no_mangle)]
pub extern "C" fn cuFuncSetAttribute(function: Handle, attribute: u32, value: i32) -> Status {
    const MAX_DYNAMIC_SHARED_SIZE_BYTES: u32 = 8;
    with_context("cuFuncSetAttribute", |mut context| {
        let kernel = context.primary().functions.get(function)?;
        require(attribute == MAX_DYNAMIC_SHARED_SIZE_BYTES, "the attribute is not simulated")?;
        let room = limits::MOST_SHARED_BYTES - kernel.shared.size();
        require((0..=room as i32).contains(&value), "the device has less shared memory")?;
        kernel.most_dynamic_shared.store(value as usize, Relaxed);
        Ok(())
    })
}
