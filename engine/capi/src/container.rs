//! Sequences, maps and none, which cross as tensors whose elements only this library can read.

use std::collections::HashMap;
use std::ptr::NonNull;

use runtime::scheduler::Result;
use runtime::{DLManagedTensorVersioned, Tensor};

use crate::OpweaveError;
use crate::boundary::{array, catch, is_null, misuse, store};

/// Imports every tensor, and each only once, so that all are deleted whatever is wrong with one.
///
/// # Safety
/// Each must be null, or valid and the caller's to give away.
unsafe fn take_over(
    tensors: &[*mut DLManagedTensorVersioned],
    names: &[&str],
) -> Result<Vec<Tensor>> {
    let mut imported = HashMap::new();
    for tensor in tensors.iter().copied().filter_map(NonNull::new) {
        // SAFETY: the caller's promise; this is the first time that it is listed.
        imported.entry(tensor).or_insert_with(|| unsafe { Tensor::from_dlpack(tensor) });
    }
    let find = |(&tensor, name): (_, &&str)| {
        Ok(imported[&NonNull::new(tensor).ok_or_else(|| is_null(name))?].clone()?)
    };
    tensors.iter().zip(names.iter().cycle()).map(find).collect()
}

/// # Safety
/// `tensor` must be null or valid.
unsafe fn container(tensor: *const DLManagedTensorVersioned) -> Result<Tensor> {
    let tensor = NonNull::new(tensor.cast_mut()).ok_or_else(|| is_null("tensor"))?;
    // SAFETY: the caller's promise.
    unsafe { Tensor::container_in(tensor) }.ok_or_else(|| misuse("the tensor is not a container"))
}

fn give_away(tensor: Tensor) -> Result<*mut DLManagedTensorVersioned> {
    Ok(tensor.into_dlpack()?.as_ptr())
}

/// Makes a sequence, of type `OPWEAVE_TYPE_SEQUENCE` and of shape [`num_items`]. It takes over the
/// items as a run does its inputs. One tensor may serve as several items.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweave_tensor_sequence(
    items: *const *mut DLManagedTensorVersioned,
    num_items: usize,
    out: *mut *mut DLManagedTensorVersioned,
) -> *mut OpweaveError {
    // SAFETY: the contract.
    unsafe {
        let items = catch(|| take_over(array(items, num_items, "items")?, &["an item"]));
        store(out, || give_away(Tensor::sequence(items?)?))
    }
}

/// Makes a map, of type `OPWEAVE_TYPE_MAP`, from two vectors of one length, which it takes over. The
/// keys are strings or 64-bit integers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweave_tensor_map(
    keys: *mut DLManagedTensorVersioned,
    values: *mut DLManagedTensorVersioned,
    out: *mut *mut DLManagedTensorVersioned,
) -> *mut OpweaveError {
    // SAFETY: the contract.
    unsafe {
        let both = catch(|| take_over(&[keys, values], &["keys", "values"]));
        store(out, || {
            both.and_then(|both| give_away(Tensor::map(both[0].clone(), both[1].clone())?))
        })
    }
}

/// Makes the empty optional, of type `OPWEAVE_TYPE_NONE`. Any other optional is simply its value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweave_tensor_none(
    out: *mut *mut DLManagedTensorVersioned,
) -> *mut OpweaveError {
    // SAFETY: the contract.
    unsafe { store(out, || give_away(Tensor::none())) }
}

/// Stores one of a sequence's items, for the caller to free. It shares the elements, read-only, and
/// may outlive the sequence.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweave_tensor_item(
    tensor: *const DLManagedTensorVersioned,
    index: usize,
    out: *mut *mut DLManagedTensorVersioned,
) -> *mut OpweaveError {
    // SAFETY: the contract.
    unsafe { store(out, || give_away(container(tensor)?.item(index).map_err(misuse)?)) }
}

/// Stores the vector of a map's keys, as `opweave_tensor_item` does an item.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweave_tensor_keys(
    tensor: *const DLManagedTensorVersioned,
    out: *mut *mut DLManagedTensorVersioned,
) -> *mut OpweaveError {
    // SAFETY: the contract.
    unsafe { store(out, || give_away(container(tensor)?.entries().map_err(misuse)?.0)) }
}

/// Stores the vector of a map's values, in the order of its keys, as `opweave_tensor_item` does an item.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweave_tensor_values(
    tensor: *const DLManagedTensorVersioned,
    out: *mut *mut DLManagedTensorVersioned,
) -> *mut OpweaveError {
    // SAFETY: the contract.
    unsafe { store(out, || give_away(container(tensor)?.entries().map_err(misuse)?.1)) }
}
