//! Outputs that are computed in `f32`, whatever their type and whether or not the node has them.

use opweave_plugin::{Call, DType, Dim, Result};

use super::shape::{self, Sizes};
use super::wide;

/// The types that are computed in `f32`.
pub(crate) const SINGLES: &[DType] = &[DType::F16, DType::BF16, DType::F32];

/// The output itself if it is of `f32`, and otherwise working memory.
pub(crate) struct Staged<'c> {
    pub(crate) data: &'c mut [f32],
    /// The index, type and shape of an output that is still to be set.
    pending: Option<(usize, DType, Sizes)>,
}

impl<'c> Staged<'c> {
    pub(crate) fn new(
        call: &'c Call<'_>,
        index: usize,
        dtype: DType,
        shape: &[Dim],
    ) -> Result<Self> {
        let (shape, is_wanted) = (shape::sizes(shape)?, index < call.num_outputs());
        if is_wanted && dtype == DType::F32 {
            return Ok(Self { data: call.output(index, &shape)?, pending: None });
        }
        let data = call.scratch(shape.iter().product())?;
        Ok(Self { data, pending: is_wanted.then_some((index, dtype, shape)) })
    }

    /// Sets the output, once all of `data` has been written.
    pub(crate) fn finish(self, call: &Call<'_>) -> Result<()> {
        let Some((index, dtype, shape)) = self.pending else { return Ok(()) };
        wide::write(call, index, dtype, &shape, self.data)
    }
}

/// Adds to each element of `to` the one at its position in `from`.
#[inline(always)]
pub(crate) fn add(to: &mut [f32], from: &[f32]) {
    to.iter_mut().zip(from).for_each(|(to, from)| *to += from);
}
