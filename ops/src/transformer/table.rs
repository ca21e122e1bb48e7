//! Looking rows up in a table, without converting those that are not used.

use opweave_plugin::{Call, Error, Result, bf16, f16};

use crate::support::number::{convert, with_type};

/// `count` rows of an input, whose last axis is a row, as `f32`. `index` names each.
#[allow(clippy::mut_from_ref, reason = "the host hands out each block once")]
pub(super) fn rows<'c>(
    call: &'c Call<'_>,
    (input, name): (usize, &str),
    count: usize,
    index: &dyn Fn(usize) -> i64,
) -> Result<&'c mut [f32]> {
    let table = call.input(input)?;
    let len = table.shape().last().copied().unwrap_or(1);
    let (height, out) = (table.len() / len.max(1), call.scratch(count.saturating_mul(len))?);
    for (at, to) in out.chunks_exact_mut(len.max(1)).enumerate() {
        let row = row(index(at), height, name)?;
        with_type!(table.dtype(), T in [f16, bf16, f32, i8, u8] => {
            table.data::<T>().map(|all| convert(&all[row * len..][..len], to))
        })?;
    }
    Ok(out)
}

pub(crate) fn row(index: i64, height: usize, name: &str) -> Result<usize> {
    usize::try_from(index).ok().filter(|&row| row < height).ok_or_else(|| {
        Error::invalid(format_args!(
            "index {index} is out of range for the {height} rows of `{name}`"
        ))
    })
}
