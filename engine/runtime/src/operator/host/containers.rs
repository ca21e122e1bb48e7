//! The services of the ABI's `opweave.containers` extension.

use opweave_abi as abi;

use super::frame::CallTensor;
use super::raw;
use super::services::make_value;
use crate::base::{Error, Result};
use crate::tensor::{DType, Tensor};

pub(super) static TABLE: abi::Containers =
    abi::Containers { size: size_of::<abi::Containers>() as u64, make, part, append };

fn held(tensor: Tensor) -> CallTensor {
    CallTensor { tensor, room: None }
}

unsafe extern "C" fn make(
    call: *mut abi::Call,
    dtype: abi::DataType,
    parts: *const abi::Value,
    count: u64,
    value: *mut abi::Value,
) -> *mut abi::Status {
    // SAFETY: the ABI.
    unsafe {
        make_value(call, value, |_, state| {
            let parts = abi::slice(parts, count).iter();
            let parts = parts.map(|&part| state.value(part)?.clone().seal());
            let parts = parts.collect::<Result<Vec<_>>>()?;
            match (raw::dtype(dtype)?, &parts[..]) {
                (DType::Sequence, _) => Tensor::sequence(parts),
                (DType::Map, [keys, values]) if values.shape().len() == 2 => {
                    Tensor::table(keys.clone(), values.clone())
                }
                (DType::Map, [keys, values]) => Tensor::map(keys.clone(), values.clone()),
                (DType::None, []) => Ok(Tensor::none()),
                (dtype, _) => Err(Error::misuse(format_args!("{count} parts make no {dtype}"))),
            }
            .map(held)
        })
    }
}

unsafe extern "C" fn part(
    call: *mut abi::Call,
    container: abi::Value,
    index: u64,
    value: *mut abi::Value,
) -> *mut abi::Status {
    // SAFETY: the ABI.
    unsafe {
        make_value(call, value, |_, state| {
            state.value(container)?.tensor.part(index as usize).map(held)
        })
    }
}

unsafe extern "C" fn append(
    call: *mut abi::Call,
    input: u64,
    item: abi::Value,
    value: *mut abi::Value,
) -> *mut abi::Status {
    // SAFETY: the ABI.
    unsafe {
        make_value(call, value, |frame, state| {
            let (item, pool) =
                (state.value(item)?.clone().seal()?, &frame.predictor.resources.host);
            frame.readable_input(state, input)?.appended(item, pool).map(held)
        })
    }
}
