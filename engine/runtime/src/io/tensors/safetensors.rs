//! The safetensors format: a JSON header, and then the elements.

use std::cmp::Reverse;
use std::fs::File;
use std::io::{BufWriter, Read, Write};

use safetensors::tensor::{Dtype, Metadata, TensorInfo};

use super::entries::Entries;
use super::spool::{Format, Spool};
use crate::base::{Error, Result, ensure};
use crate::io::unavailable;
use crate::tensor::{DType, Tensor, byte_size};

pub(super) const FORMAT: Format = Format { admit, write };

/// The format's own limit.
const LONGEST_HEADER: u64 = 100_000_000;
const TYPES: [(DType, Dtype); 18] = [
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::U8, Dtype::U8),
    (DType::U16, Dtype::U16),
    (DType::U32, Dtype::U32),
    (DType::U64, Dtype::U64),
    (DType::Bool, Dtype::BOOL),
    (DType::F8E4M3FN, Dtype::F8_E4M3),
    (DType::F8E4M3FNUZ, Dtype::F8_E4M3FNUZ),
    (DType::F8E5M2, Dtype::F8_E5M2),
    (DType::F8E5M2FNUZ, Dtype::F8_E5M2FNUZ),
    (DType::F8E8M0, Dtype::F8_E8M0),
];

/// A file starts with the header's length in 64 bits, and the header with a brace.
pub(super) fn recognises(bytes: &[u8]) -> bool {
    matches!(bytes, [_, _, _, _, 0, 0, 0, 0, b'{', ..])
}

pub(super) fn read(bytes: &[u8], wanted: &str) -> Result<Tensor> {
    open(bytes)?.tensor(wanted)
}

pub(super) fn open(bytes: &[u8]) -> Result<Entries<'_>> {
    let header = Header::read(bytes, bytes.len() as u64)?;
    let names = header.names.clone();
    let read = move |index| {
        let (dtype, shape, start) = header.entry(index)?;
        Tensor::from_bytes(dtype, shape, &bytes[start as usize..][..byte_size(dtype, shape, 0)?])
    };
    Ok(Entries { names, read: Box::new(read) })
}

/// Entries that cover the rest of a file without gaps.
pub(in crate::io) struct Header {
    /// In alphabetical order.
    pub(in crate::io) names: Vec<String>,
    entries: Metadata,
    end: u64,
}

impl Header {
    /// Reads the start of a file of `size` bytes. `SafeTensors::deserialize` would need all of it,
    /// and add the tensors' length to the header's unchecked.
    pub(in crate::io) fn read(mut file: impl Read, size: u64) -> Result<Self> {
        let mut read = || {
            let mut length = [0; 8];
            let length = file.read_exact(&mut length).map(|()| u64::from_le_bytes(length));
            let length = length.ok().filter(|&length| length <= size.saturating_sub(8));
            let length = length.ok_or_else(|| Error::invalid("it ends inside the header"))?;
            ensure!(length <= LONGEST_HEADER, "its header is too long");
            let mut text = vec![0; length as usize];
            file.read_exact(&mut text).map_err(Error::invalid)?;
            let entries: Metadata = serde_json::from_slice(&text).map_err(Error::invalid)?;
            let (needed, found) = (entries.data_len() as u64, size - 8 - length);
            ensure!(needed == found, "its tensors take {needed} bytes, but it has {found}");
            let mut names = entries.offset_keys();
            names.sort();
            Ok(Self { names, entries, end: 8 + length })
        };
        read().map_err(|error: Error| error.context("not a valid .safetensors file"))
    }

    /// An entry's type and shape, and where in the file it starts.
    pub(in crate::io) fn entry(&self, index: usize) -> Result<(DType, &[usize], u64)> {
        let entry = self.entries.info(&self.names[index]).expect("the names are the entries'");
        match TYPES.iter().find(|(_, theirs)| *theirs == entry.dtype) {
            Some(&(dtype, _)) => Ok((dtype, &entry.shape, self.end + entry.data_offsets.0 as u64)),
            None => Err(Error::unsupported(format_args!("type {} is not supported", entry.dtype))),
        }
    }
}

fn admit(name: &str, tensor: &Tensor) -> Result<Tensor> {
    ensure!(name != "__metadata__", "safetensors reserves this name");
    let tensor =
        if type_for(tensor.dtype()).is_ok() { tensor.clone() } else { tensor.widened()? };
    type_for(tensor.dtype()).map(|_| tensor)
}

fn type_for(dtype: DType) -> Result<Dtype> {
    let known = TYPES.iter().find(|(ours, _)| *ours == dtype);
    known.map(|&(_, theirs)| theirs).ok_or_else(|| {
        Error::unsupported(format_args!(
            "safetensors cannot hold {dtype} elements; write .npz or .jsonl"
        ))
    })
}

fn write(file: &mut BufWriter<File>, mut arrays: Vec<Spool>) -> Result<()> {
    // With the widest types first, and a header padded to 8 bytes, every tensor is aligned.
    arrays.sort_by_key(|array| Reverse(array.dtype.size()));
    let (mut entries, mut end) = (Vec::new(), 0);
    for Spool { name, dtype, shape, .. } in &arrays {
        let start = end;
        end += byte_size(*dtype, shape, 0)?;
        let (dtype, shape) = (type_for(*dtype)?, shape.clone());
        entries.push((name.clone(), TensorInfo { dtype, shape, data_offsets: (start, end) }));
    }
    let entries = Metadata::new(None, entries).map_err(Error::invalid)?;
    let mut header = serde_json::to_vec(&entries).map_err(Error::invalid)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    file.write_all(&(header.len() as u64).to_le_bytes()).map_err(unavailable)?;
    file.write_all(&header).map_err(unavailable)?;
    arrays.into_iter().try_for_each(|array| array.copy_to(file))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::io::testing::assert_refused;

    #[test]
    fn offsets_near_the_largest_integer_are_refused() {
        const SIZE: u64 = u64::MAX / 8;
        let entry = |n: u64| {
            let offsets = [n * SIZE, (n + 1) * SIZE];
            format!(r#""{n}":{{"dtype":"U8","shape":[{SIZE}],"data_offsets":{offsets:?}}}"#)
        };
        let header = format!("{{{}}}", (0..8).map(entry).collect::<Vec<_>>().join(","));
        let file = [&header.len().to_le_bytes(), header.as_bytes()].concat();
        assert_refused(read(&file, "0"), "bytes, but it has 0");
    }
}
