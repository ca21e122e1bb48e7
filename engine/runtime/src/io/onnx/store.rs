//! The elements that are not in the outline: in the model's own file, or in files beside it.
//!
//! They are read, and never mapped: a mapped file that someone truncates ends the process.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use prost::bytes::Bytes;

use super::{blame, outline, proto};
use crate::base::config::usable_memory;
use crate::base::{Error, Result, ensure};
use crate::io::location::{Location, open_regular};
use crate::tensor::memory::{Allocation, Arena, LARGE, Storage, out_of_memory};
use crate::tensor::{DType, Tensor, byte_size, check_bytes};

const MOST_SPARSE_BYTES: usize = 2 << 30;

pub(super) struct Store<'m> {
    location: &'m Location,
    path: PathBuf,
    file: File,
    contents: Contents,
    /// The path of each file of external data, by the name that the model gives it.
    external: BTreeMap<String, PathBuf>,
    sparse_bytes: usize,
}

impl<'m> Store<'m> {
    /// Opens a model, and reads its outline.
    pub(super) fn open(location: &'m Location) -> Result<(Self, Bytes)> {
        let path = location.fetch()?;
        let file = open_regular(&path)?;
        let outline = outline::read(&file)?;
        let (contents, external, sparse_bytes) = Default::default();
        Ok((Self { location, path, file, contents, external, sparse_bytes }, outline))
    }

    /// The files that were read.
    pub(super) fn into_files(self) -> Vec<PathBuf> {
        [self.path].into_iter().chain(self.external.into_values()).collect()
    }

    /// Memory for a tensor that the file does not spell out.
    pub(super) fn zeros(&mut self, bytes: usize) -> Result<Storage> {
        self.sparse_bytes = self.sparse_bytes.saturating_add(bytes);
        ensure!(
            self.sparse_bytes <= MOST_SPARSE_BYTES,
            "sparse tensors would take more than the limit of 2 GiB"
        );
        Allocation::on_host(bytes).map(Storage::foreign)
    }

    pub(super) fn internal(
        &mut self,
        dtype: DType,
        shape: &[usize],
        offset: u64,
        length: u64,
    ) -> Result<Tensor> {
        self.contents.read(&self.file, dtype, shape, offset, length)
    }

    pub(super) fn external(
        &mut self,
        dtype: DType,
        shape: &[usize],
        entries: &[proto::Entry],
    ) -> Result<Tensor> {
        let value = |key| entries.iter().rfind(|entry| entry.key == key).map(|entry| &*entry.value);
        let number = |key| {
            let wrong = |text| Error::invalid(format_args!("`{text}` cannot be its {key}"));
            value(key).map(|text| text.parse::<u64>().map_err(|_| wrong(text))).transpose()
        };
        let name = value("location");
        let name = name.ok_or_else(|| Error::invalid("its external data has no location"))?;
        let mut read = || {
            let needed = byte_size(dtype, shape, 0)? as u64;
            let (offset, length) = (number("offset")?, number("length")?);
            // Not kept open, since each of thousands of tensors may have a file of its own.
            if !self.external.contains_key(name) {
                self.external.insert(name.into(), self.location.fetch_beside(&self.path, name)?);
            }
            let file = open_regular(&self.external[name])?;
            self.contents.read(&file, dtype, shape, offset.unwrap_or(0), length.unwrap_or(needed))
        };
        read().map_err(blame("external data", name))
    }
}

/// What has been read.
struct Contents {
    /// By device and inode.
    files: HashMap<(u64, u64), Content>,
    /// How many more bytes the machine could hold. A sparse file may claim any number.
    room: u64,
    arena: Arena,
}

impl Default for Contents {
    fn default() -> Self {
        Self { files: HashMap::new(), room: usable_memory() as u64, arena: Arena::default() }
    }
}

#[derive(Default)]
struct Content {
    /// By type, offset and length. Tied weights name the same bytes, and share them.
    tensors: HashMap<(DType, u64, u64), Tensor>,
    bytes: u64,
}

impl Contents {
    fn read(
        &mut self,
        file: &File,
        dtype: DType,
        shape: &[usize],
        offset: u64,
        length: u64,
    ) -> Result<Tensor> {
        check_bytes(dtype, shape, length as usize)?;
        let metadata = file.metadata().map_err(Error::invalid)?;
        let size = metadata.len();
        ensure!(
            offset.checked_add(length).is_some_and(|end| end <= size),
            "{length} bytes from byte {offset} on do not fit the file, which has {size}"
        );
        let content = self.files.entry((metadata.dev(), metadata.ino())).or_insert_with(|| {
            self.arena.expect(size.min(self.room) as usize);
            Content::default()
        });
        if let Some(shared) = content.tensors.get(&(dtype, offset, length)) {
            return shared.reshape(shape);
        }
        content.bytes += length;
        ensure!(
            content.bytes <= size,
            "the tensors overlap, and take more bytes than the file has"
        );
        let too_much = || out_of_memory("the weights take more than this machine or container has");
        self.room = self.room.checked_sub(length).ok_or_else(too_much)?;
        let memory = |bytes| {
            let allocation =
                if bytes < LARGE { Allocation::on_heap(bytes) } else { self.arena.allocate(bytes) };
            allocation.map(Storage::foreign)
        };
        let read = |elements: &mut _| file.read_exact_at(elements, offset).map_err(Error::invalid);
        let tensor = Tensor::read_in(dtype, shape, length as usize, memory, read)?;
        content.tensors.insert((dtype, offset, length), tensor.clone());
        Ok(tensor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ErrorKind;

    #[test]
    fn weights_beyond_the_machines_memory_are_refused_before_they_are_read() {
        let (file, mut contents) =
            (tempfile::tempfile().unwrap(), Contents { room: 150, ..Contents::default() });
        file.set_len(200).unwrap();
        let mut read = |offset| contents.read(&file, DType::U8, &[100], offset, 100);
        assert!(read(0).is_ok() && read(0).is_ok());
        assert_eq!(read(100).unwrap_err().kind(), ErrorKind::OutOfMemory);
    }
}
