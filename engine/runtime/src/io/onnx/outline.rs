//! A model's file without the elements of its large tensors.
//!
//! The outline is a model's message itself, in which such a tensor says where in the file its
//! elements are. They can then be read straight into their own memory, and are never held twice.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};

use prost::Message;
use prost::bytes::Bytes;

use super::{damaged, proto};
use crate::base::{Error, Result, ensure};

/// A smaller field is not worth a read of its own.
const LARGE: u64 = 1024;
/// Messages below this depth are copied whole. It is more than the deepest subgraph needs.
const DEEPEST: usize = 256;
/// The numbers of a tensor's fields.
const FLOAT_DATA: u64 = 4;
const RAW_DATA: u64 = 9;
/// Those of an attribute's lists of floats, integers and strings.
const LISTS: [u64; 3] = [7, 8, 9];

/// The messages on the way to a tensor.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Model,
    Function,
    Graph,
    Node,
    Attribute,
    Tensor,
}

impl Kind {
    /// What the field of this number holds, if that is on the way.
    fn of_field(self, number: u64) -> Option<Self> {
        match (self, number) {
            (Self::Model, 7) | (Self::Attribute, 6) => Some(Self::Graph),
            (Self::Model, 25) => Some(Self::Function),
            (Self::Graph, 1) | (Self::Function, 7) => Some(Self::Node),
            (Self::Node, 5) => Some(Self::Attribute),
            (Self::Graph | Self::Attribute, 5) => Some(Self::Tensor),
            _ => None,
        }
    }
}

pub(super) fn read(file: &File) -> Result<Bytes> {
    let length = file.metadata().map_err(Error::invalid)?.len();
    let mut file = BufReader::new(file);
    ensure!(
        !file.fill_buf().map_err(Error::invalid)?.starts_with(b"version https://git-lfs"),
        "this is a Git LFS pointer, not the model; run `git lfs pull`"
    );
    let mut skimmer = Skimmer { file, position: 0, outline: Vec::new() };
    skimmer.message(Kind::Model, length, 0)?;
    Ok(skimmer.outline.into())
}

struct Skimmer<'f> {
    file: BufReader<&'f File>,
    position: u64,
    outline: Vec<u8>,
}

impl Skimmer<'_> {
    /// Outlines the fields from here to `end`.
    fn message(&mut self, kind: Kind, end: u64, depth: usize) -> Result<()> {
        let (start, written, mut has_elements) = (self.position, self.outline.len(), false);
        while self.position < end {
            let before_key = self.outline.len();
            let key = self.varint(end)?;
            let (number, before_length) = (key >> 3, self.outline.len());
            let are_elements = kind == Kind::Tensor && matches!(number, FLOAT_DATA | RAW_DATA);
            if are_elements && std::mem::replace(&mut has_elements, true) {
                // They come in pieces, which the decoder must join.
                self.outline.truncate(written);
                self.seek(start)?;
                return self.copy(end - start, end);
            }
            if kind == Kind::Attribute && LISTS.contains(&number) {
                // It holds no tensor, and each element may be a field.
                return self.copy(end - self.position, end);
            }
            let (length, is_delimited) = match (number, key & 7) {
                (1.., 0) => (self.varint(end).map(|_| 0)?, false),
                (1.., 1) => (8, false),
                (1.., 2) => (self.varint(end)?, true),
                (1.., 5) => (4, false),
                _ => return Err(damaged(format_args!("no field can start with {key:#x}"))),
            };
            let is_large = is_delimited && (LARGE..=end - self.position).contains(&length);
            if is_large && are_elements {
                let (offset, are_floats) = (self.position, number == FLOAT_DATA);
                let skipped = Some(proto::Skipped { offset, length, are_floats });
                self.outline.truncate(before_key);
                self.outline
                    .extend(proto::Tensor { skipped, ..Default::default() }.encode_to_vec());
                self.seek(offset + length)?;
            } else if let Some(inner) =
                kind.of_field(number).filter(|_| is_large && depth < DEEPEST)
            {
                let before_fields = self.outline.len();
                self.message(inner, self.position + length, depth + 1)?;
                let (length, mut encoded) = (self.outline.len() - before_fields, Vec::new());
                prost::encode_length_delimiter(length, &mut encoded).map_err(damaged)?;
                self.outline.splice(before_length..before_fields, encoded);
            } else {
                self.copy(length, end)?;
            }
        }
        Ok(())
    }

    /// Copies a number, and returns it.
    fn varint(&mut self, end: u64) -> Result<u64> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            self.copy(1, end)?;
            let byte = self.outline[self.outline.len() - 1];
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        Err(damaged("a number has too many bytes"))
    }

    fn copy(&mut self, length: u64, end: u64) -> Result<()> {
        if length > end - self.position {
            return Err(damaged(format_args!("a field at byte {} is too long", self.position)));
        }
        let written = self.outline.len();
        self.outline.try_reserve(length as usize).map_err(crate::tensor::memory::out_of_memory)?;
        self.outline.resize(written + length as usize, 0);
        self.position += length;
        self.file.read_exact(&mut self.outline[written..]).map_err(Error::invalid)
    }

    fn seek(&mut self, position: u64) -> Result<()> {
        let distance = position as i64 - self.position as i64;
        self.position = position;
        self.file.seek_relative(distance).map_err(Error::invalid)
    }
}
