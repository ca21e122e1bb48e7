//! Making tensors in new host memory, wherever the caller takes that from.

use std::slice;

use opweave_plugin::__private::dtype_to_abi;

use super::Tensor;
use super::size::{byte_size, check_bytes, check_count, check_offsets};
use crate::base::{Error, Result};
use crate::tensor::DType;
use crate::tensor::memory::Storage;

impl Tensor {
    /// Copies strings, which fill `shape`, into new host memory.
    pub(crate) fn from_strings_in<'s>(
        shape: &[usize],
        strings: impl Iterator<Item = &'s [u8]> + Clone,
        memory: impl FnOnce(usize) -> Result<Storage>,
    ) -> Result<Self> {
        let (count, total) = (strings.clone().count(), strings.clone().map(<[u8]>::len).sum());
        check_count(shape, count)?;
        Self::filled(DType::String, shape, total, memory, |raw| {
            let (offsets, bytes) = raw.split_at_mut(8 * (count + 1));
            let mut end = 0;
            offsets[..8].fill(0);
            for (string, offset) in strings.zip(offsets[8..].chunks_mut(8)) {
                bytes[end..][..string.len()].copy_from_slice(string);
                end += string.len();
                offset.copy_from_slice(&end.to_le_bytes());
            }
        })
    }

    /// Like [`from_bytes`](Self::from_bytes), into new host memory.
    pub(crate) fn from_bytes_in(
        dtype: DType,
        shape: &[usize],
        bytes: &[u8],
        memory: impl FnOnce(usize) -> Result<Storage>,
    ) -> Result<Self> {
        Self::read_in(dtype, shape, bytes.len(), memory, |raw| {
            raw.copy_from_slice(bytes);
            Ok(())
        })
    }

    /// Lets `read` write `size` bytes of little-endian elements straight into new host memory.
    pub(crate) fn read_in(
        dtype: DType,
        shape: &[usize],
        size: usize,
        memory: impl FnOnce(usize) -> Result<Storage>,
        read: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Self> {
        check_bytes(dtype, shape, size)?;
        let mut outcome = Ok(());
        let tensor = Self::filled(dtype, shape, 0, memory, |raw| {
            outcome = read(raw);
            if dtype == DType::Bool {
                raw.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
            } else if let bits @ ..8 = dtype_to_abi(dtype).bits {
                raw.iter_mut().for_each(|byte| *byte &= (1 << bits) - 1);
            }
        });
        outcome.and(tensor)
    }

    /// The same for all `size` bytes of [`raw`](Self::raw), which for strings are checked.
    pub(crate) fn read_raw_in(
        dtype: DType,
        shape: &[usize],
        size: usize,
        memory: impl FnOnce(usize) -> Result<Storage>,
        read: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Self> {
        if dtype != DType::String {
            return Self::read_in(dtype, shape, size, memory, read);
        }
        let (text, mut outcome) = (size.checked_sub(byte_size(dtype, shape, 0)?), Ok(()));
        let text = text.ok_or_else(|| Error::misuse("strings lack some of their offsets"))?;
        let tensor = Self::filled(dtype, shape, text, memory, |raw| outcome = read(raw))?;
        outcome.and_then(|()| check_offsets(tensor.string_offsets()?, text)).map(|()| tensor)
    }

    /// Copies one or more tensors of one type and shape along a new first axis, into new host memory.
    pub(crate) fn stack<'t>(
        rows: impl ExactSizeIterator<Item = &'t Self> + Clone,
        memory: impl FnOnce(usize) -> Result<Storage>,
    ) -> Result<Self> {
        let first = rows.clone().next().ok_or_else(|| Error::misuse("nothing to stack"))?;
        let mut shape = first.shape.clone();
        shape.insert(0, rows.len());
        Self::concatenate(&shape, rows, memory)
    }

    /// Copies the elements of one or more tensors of one type, which fill `shape`, into new host memory.
    pub(crate) fn concatenate<'t>(
        shape: &[usize],
        parts: impl Iterator<Item = &'t Self> + Clone,
        memory: impl FnOnce(usize) -> Result<Storage>,
    ) -> Result<Self> {
        let dtype = parts.clone().next().ok_or_else(|| Error::misuse("nothing to join"))?.dtype;
        parts.clone().try_for_each(|part| part.expect(dtype))?;
        check_count(shape, parts.clone().map(Self::len).sum())?;
        if dtype == DType::String {
            let strings = parts.flat_map(|part| part.strings().into_iter().flatten());
            return Self::from_strings_in(shape, strings, memory);
        }
        Self::filled(dtype, shape, 0, memory, |raw| {
            parts.flat_map(Self::raw).fold(raw, |rest, from| {
                let (to, rest) = rest.split_at_mut(from.len());
                to.copy_from_slice(from);
                rest
            });
        })
    }

    /// A copy of a host tensor in new host memory.
    pub(crate) fn copy_in(&self, memory: impl FnOnce(usize) -> Result<Storage>) -> Result<Self> {
        match self.dtype {
            DType::String => Self::from_strings_in(&self.shape, self.strings()?, memory),
            _ => Self::from_bytes_in(self.dtype, &self.shape, self.raw()?, memory),
        }
    }

    /// A tensor in new host memory, whose arbitrary bytes `fill` makes valid.
    pub(super) fn filled(
        dtype: DType,
        shape: &[usize],
        string_bytes: usize,
        memory: impl FnOnce(usize) -> Result<Storage>,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<Self> {
        let size = byte_size(dtype, shape, string_bytes)?;
        let storage = memory(size)?;
        // SAFETY: initialised host memory of this size, which nothing else has seen.
        fill(unsafe { slice::from_raw_parts_mut(storage.address(), size) });
        Ok(Self::over(storage, dtype, shape))
    }
}
