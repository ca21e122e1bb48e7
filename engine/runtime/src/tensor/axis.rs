//! Taking tensors apart along an axis, and stacking them along a new one, as loops do.

use std::ops::Range;
use std::sync::Arc;

use super::memory::Pool;
use super::{DType, Tensor, byte_size, check_rank};
use crate::base::{Result, ensure};

impl Tensor {
    /// The slice at an index of an axis, without that axis.
    pub(crate) fn slice_at(&self, axis: usize, index: usize, pool: &Arc<Pool>) -> Result<Self> {
        let (outer, inner) = (&self.shape[..axis], &self.shape[axis + 1..]);
        let [count, len] = [outer, inner].map(|sizes| sizes.iter().product::<usize>());
        let shape = [outer, inner].concat();
        if count == 1 && self.dtype != DType::String {
            return self.view(index * len, &shape);
        }
        self.pick(&shape, len, (0..count).map(|at| at * self.shape[axis] + index), pool)
    }

    /// A copy of some positions of the first axis.
    pub(crate) fn copy_rows(&self, rows: Range<usize>, pool: &Arc<Pool>) -> Result<Self> {
        let shape = [&[rows.len()], &self.shape[1..]].concat();
        self.pick(&shape, self.shape[1..].iter().product(), rows, pool)
    }

    /// Moves the first axis to another place, and may reverse it.
    pub(crate) fn move_first_axis(
        self,
        axis: usize,
        reverses: bool,
        pool: &Arc<Pool>,
    ) -> Result<Self> {
        if axis == 0 && !reverses {
            return Ok(self);
        }
        let (moved, outer, inner) = (self.shape[0], &self.shape[1..=axis], &self.shape[axis + 1..]);
        let [count, len] = [outer, inner].map(|sizes| sizes.iter().product::<usize>());
        let index = |at: usize| if reverses { moved - 1 - at % moved } else { at % moved };
        let runs = (0..count * moved).map(|at| index(at) * count + at / moved);
        self.pick(&[outer, &[moved], inner].concat(), len, runs, pool)
    }

    /// A new tensor of the chosen runs of `len` elements.
    fn pick(
        &self,
        shape: &[usize],
        len: usize,
        runs: impl Iterator<Item = usize> + Clone,
        pool: &Arc<Pool>,
    ) -> Result<Self> {
        let (raw, memory) = (self.raw()?, |bytes| pool.storage(bytes));
        let runs = runs.take(if len == 0 { 0 } else { usize::MAX });
        if let Ok(offsets) = self.string_offsets() {
            let string = |at: usize| &raw[size_of_val(offsets)..][offsets[at]..offsets[at + 1]];
            let strings = runs.flat_map(|run| run * len..(run + 1) * len).map(string);
            return Self::from_strings_in(shape, strings, memory);
        }
        let size = len * self.dtype.size();
        Self::read_in(self.dtype, shape, byte_size(self.dtype, shape, 0)?, memory, |to| {
            let places = to.chunks_mut(size.max(1));
            places.zip(runs).for_each(|(to, run)| to.copy_from_slice(&raw[run * size..][..size]));
            Ok(())
        })
    }
}

/// Tensors of one type and shape, which are copied in one by one.
pub(crate) struct Stack {
    /// How many there will be at most.
    most: usize,
    len: usize,
    like: Option<(DType, Vec<usize>)>,
    /// For strings, each one's length and then its bytes.
    bytes: Option<Tensor>,
    used: usize,
}

impl Stack {
    pub(crate) fn new(most: usize) -> Self {
        Self { most, len: 0, like: None, bytes: None, used: 0 }
    }

    pub(crate) fn push(&mut self, tensor: &Tensor, pool: &Arc<Pool>) -> Result<()> {
        let (dtype, shape) = self.like.get_or_insert_with(|| (tensor.dtype, tensor.shape.to_vec()));
        ensure!(
            *dtype == tensor.dtype && *shape == tensor.shape(),
            "it must be {dtype} {shape:?} on every trip, not {tensor}"
        );
        self.len += 1;
        if tensor.dtype != DType::String {
            let raw = tensor.raw()?;
            return self.write(raw, self.most.saturating_mul(raw.len()), pool);
        }
        tensor.strings()?.try_for_each(|string| {
            self.write(&string.len().to_le_bytes(), usize::MAX, pool)?;
            self.write(string, usize::MAX, pool)
        })
    }

    /// Room doubles as it is needed, up to `most` bytes, and counts against the memory limit.
    fn write(&mut self, bytes: &[u8], most: usize, pool: &Arc<Pool>) -> Result<()> {
        let end = self.used + bytes.len();
        let buffer = match self.bytes.take() {
            Some(buffer) if end <= buffer.len() => buffer,
            old => {
                let room = end.saturating_mul(2).max(4096).min(most).max(end);
                let storage = pool.uncached(room)?;
                let old = old.as_ref().map_or(Ok(&[][..]), Tensor::raw)?;
                // SAFETY: a new block, which has room for what the old one holds.
                unsafe { storage.address().copy_from_nonoverlapping(old.as_ptr(), self.used) };
                Tensor::over(storage, DType::U8, &[room])
            }
        };
        // SAFETY: it has room for `end` bytes, and nothing else has seen it.
        unsafe {
            buffer.address().add(self.used).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        };
        (self.bytes, self.used) = (Some(buffer), end);
        Ok(())
    }

    /// Adds zeros or empty strings until it is full. Without any tensor, each is like `absent`.
    pub(crate) fn pad(&mut self, absent: &(DType, Vec<usize>), pool: &Arc<Pool>) -> Result<()> {
        let (dtype, shape) = self.like.as_ref().unwrap_or(absent);
        let zeros =
            Tensor::filled(*dtype, shape, 0, |bytes| pool.storage(bytes), |raw| raw.fill(0))?;
        if zeros.is_empty() && self.len > 0 {
            self.len = self.most;
        }
        (self.len..self.most).try_for_each(|_| self.push(&zeros, pool))
    }

    /// All of them along a new first axis. Without any, each is taken to be like `absent`.
    pub(crate) fn finish(self, absent: &(DType, Vec<usize>), pool: &Arc<Pool>) -> Result<Tensor> {
        let (dtype, each) = self.like.as_ref().unwrap_or(absent);
        let (shape, memory) = ([&[self.len], &each[..]].concat(), |bytes| pool.storage(bytes));
        check_rank(shape.len())?;
        match (self.bytes, *dtype) {
            (None, dtype) => Tensor::filled(dtype, &shape, 0, memory, |raw| raw.fill(0)),
            (Some(bytes), DType::String) => {
                let mut rest = &bytes.raw()?[..self.used];
                let strings = std::iter::from_fn(move || {
                    let (len, text) = rest.split_first_chunk()?;
                    let string;
                    (string, rest) = text.split_at(usize::from_le_bytes(*len));
                    Some(string)
                });
                Tensor::from_strings_in(&shape, strings, memory)
            }
            (Some(bytes), dtype) => {
                super::count(&shape)?;
                Ok(Tensor { dtype, shape: shape.into(), ..bytes })
            }
        }
    }
}
