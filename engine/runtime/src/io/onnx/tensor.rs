//! ONNX's element types and tensors.

use opweave_plugin::__private::dtype_to_abi;

use super::proto;
use super::store::Store;
use crate::base::{Error, Result, ensure};
use crate::io::numbers::from_integers;
use crate::tensor::memory::{Allocation, Storage};
use crate::tensor::{DType, Tensor, check_rank, count};

/// By ONNX's number, from 1: our type, or else ONNX's name.
const TYPES: [Result<DType, &str>; 26] = [
    Ok(DType::F32),
    Ok(DType::U8),
    Ok(DType::I8),
    Ok(DType::U16),
    Ok(DType::I16),
    Ok(DType::I32),
    Ok(DType::I64),
    Ok(DType::String),
    Ok(DType::Bool),
    Ok(DType::F16),
    Ok(DType::F64),
    Ok(DType::U32),
    Ok(DType::U64),
    Err("complex64"),
    Err("complex128"),
    Ok(DType::BF16),
    Ok(DType::F8E4M3FN),
    Ok(DType::F8E4M3FNUZ),
    Ok(DType::F8E5M2),
    Ok(DType::F8E5M2FNUZ),
    Ok(DType::U4),
    Ok(DType::I4),
    Ok(DType::F4E2M1),
    Ok(DType::F8E8M0),
    Ok(DType::U2),
    Ok(DType::I2),
];

pub(super) fn element_type(number: i32) -> Result<DType> {
    ensure!(number > 0, "the element type is missing");
    let name = match TYPES.get(number as usize - 1) {
        Some(&Ok(dtype)) => return Ok(dtype),
        Some(&Err(name)) => name.into(),
        None => number.to_string(),
    };
    Err(Error::unsupported(format_args!("element type {name} is not supported")))
}

/// Reads or copies raw elements once, into aligned memory, and takes over typed ones where it can.
pub(super) fn convert(tensor: proto::Tensor, store: &mut Store<'_>) -> Result<Tensor> {
    if tensor.segment.is_some() {
        return Err(Error::unsupported("tensors in segments are not supported"));
    }
    let dtype = element_type(tensor.data_type)?;
    check_rank(tensor.dims.len())?;
    ensure!(tensor.dims.iter().all(|&size| size >= 0), "{:?} is not a shape", tensor.dims);
    let shape = &tensor.dims.iter().map(|&size| size as usize).collect::<Vec<_>>();
    if !DType::NARROW.contains(&dtype) {
        return elements(tensor, dtype, shape, store);
    }
    // The file packs narrow elements into bytes, from the lowest bits on.
    let (bits, count) = (dtype_to_abi(dtype).bits, count(shape)?);
    let each = usize::from(8 / bits);
    let packed = elements(tensor, DType::U8, &[count.div_ceil(each)], store)?;
    let memory = |bytes| Allocation::on_host(bytes).map(Storage::foreign);
    Tensor::read_in(dtype, shape, count, memory, |unpacked| {
        for (elements, byte) in unpacked.chunks_mut(each).zip(packed.bytes()?) {
            let places = elements.iter_mut().zip((0..8).step_by(bits.into()));
            places.for_each(|(element, shift)| *element = byte >> shift & u8::MAX >> (8 - bits));
        }
        Ok(())
    })
}

fn elements(
    tensor: proto::Tensor,
    dtype: DType,
    shape: &[usize],
    store: &mut Store<'_>,
) -> Result<Tensor> {
    if tensor.data_location != 0 {
        return store.external(dtype, shape, &tensor.external_data);
    }
    if let Some(proto::Skipped { offset, length, are_floats }) = tensor.skipped {
        ensure!(!are_floats || dtype == DType::F32, "its elements are f32, not {dtype}");
        return store.internal(dtype, shape, offset, length);
    }
    match dtype {
        _ if !tensor.raw_data.is_empty() => Tensor::from_bytes(dtype, shape, &tensor.raw_data),
        DType::String => Tensor::from_strings(shape, &tensor.string_data),
        DType::F32 => Tensor::new(shape, tensor.float_data),
        DType::F64 => Tensor::new(shape, tensor.double_data),
        DType::I64 => Tensor::new(shape, tensor.int64_data),
        DType::U32 | DType::U64 => from_integers(dtype, shape, tensor.uint64_data),
        DType::Bool => Tensor::new(shape, tensor.int32_data.iter().map(|&x| x != 0).collect()),
        DType::F16 | DType::BF16 => {
            let bits = from_integers(DType::U16, shape, tensor.int32_data)?;
            Tensor::from_bytes(dtype, shape, bits.bytes()?)
        }
        _ => from_integers(dtype, shape, tensor.int32_data),
    }
}
