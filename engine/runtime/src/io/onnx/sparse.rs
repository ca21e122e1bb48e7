//! Sparse constants, which are made dense.

use super::store::Store;
use super::{decode, proto, tensor};
use crate::base::{Result, ensure};
use crate::tensor::{DType, Tensor, byte_size, check_rank};

pub(super) fn convert(sparse: &proto::SparseTensor, store: &mut Store<'_>) -> Result<Tensor> {
    check_rank(sparse.dims.len())?;
    ensure!(sparse.dims.iter().all(|&size| size >= 0), "{:?} is not a shape", sparse.dims);
    let shape: Vec<_> = sparse.dims.iter().map(|&size| size as usize).collect();
    let values = tensor::convert(decode(sparse.values.clone())?, store)?;
    let indices = tensor::convert(decode(sparse.indices.clone())?, store)?;
    ensure!(values.dtype() != DType::String, "a sparse tensor cannot hold strings");
    let (dtype, size) = (values.dtype(), byte_size(values.dtype(), &shape, 0)?);

    // An index is a position among all the elements, or has a number for each axis.
    let limits = match *indices.shape() {
        [_, _] => &shape[..],
        _ => &[shape.iter().product()],
    };
    ensure!(
        indices.len() == values.len() * limits.len() && !limits.is_empty(),
        "its indices, {indices}, do not suit its values, {values}"
    );
    let memory = store.zeros(size)?;
    Tensor::read_in(
        dtype,
        &shape,
        size,
        |_| Ok(memory),
        |dense| {
            let indices = indices.data::<i64>()?.chunks(limits.len());
            for (index, value) in indices.zip(values.bytes()?.chunks(dtype.size())) {
                let mut at = 0;
                for (&number, &limit) in index.iter().zip(limits) {
                    ensure!(
                        (0..limit as i64).contains(&number),
                        "the index {index:?} is out of range"
                    );
                    at = at * limit + number as usize;
                }
                dense[at * value.len()..][..value.len()].copy_from_slice(value);
            }
            Ok(())
        },
    )
}
