//! Batches on their way to a format that needs each array whole, and its shape first.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::Path;

use super::blame;
use super::spill::{Spill, Spilled};
use super::temporary::TemporaryFile;
use crate::base::{Error, Result, ensure, list};
use crate::io::output_file::{Named, Sink};
use crate::io::unavailable;
use crate::tensor::{DType, Tensor};

/// The size of a buffer.
const CHUNK: usize = 1 << 16;
const ADVICE: &str = "write .jsonl, where batches may differ";

pub(super) struct Format {
    /// Refuses what the format cannot hold.
    pub(super) admit: fn(&str, &Tensor) -> Result<()>,
    pub(super) write: fn(&mut BufWriter<File>, Vec<Spool>) -> Result<()>,
}

pub(super) struct Archive {
    temporary: TemporaryFile,
    format: Format,
    /// `None` before the first batch.
    arrays: Option<Vec<Spool>>,
}

impl Archive {
    pub(super) fn new(temporary: TemporaryFile, format: Format) -> Self {
        Self { temporary, format, arrays: None }
    }
}

impl Sink for Archive {
    fn append(&mut self, batch: &[Named<'_>]) -> Result<()> {
        let folder = self.temporary.folder();
        let arrays = self.arrays.get_or_insert_with(|| Spool::for_each(batch, folder));
        let by_name: HashMap<_, _> = batch.iter().map(|named| (named.0, named)).collect();
        let find = |array: &Spool| by_name.get(array.name.as_str()).copied();
        ensure!(
            batch.len() == arrays.len() && arrays.iter().all(|array| find(array).is_some()),
            "this batch has {}, but the first has {}; {ADVICE}",
            list(batch.iter().map(|(name, _)| name)),
            list(arrays.iter().map(|array| &array.name))
        );
        for array in arrays {
            let (name, tensor) = find(array).expect("the names were compared");
            (self.format.admit)(name, tensor)
                .and_then(|()| array.push(tensor))
                .map_err(blame(name))?;
        }
        Ok(())
    }

    fn set(&mut self, tensors: &[Named<'_>]) -> Result<()> {
        let is_alone = self.arrays.is_none();
        self.append(tensors)?;
        for (array, (_, tensor)) in
            self.arrays.iter_mut().flatten().zip(tensors).filter(|_| is_alone)
        {
            array.shape = tensor.shape().into(); // rank 0 stays rank 0
        }
        Ok(())
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        (self.format.write)(&mut self.temporary.file, self.arrays.unwrap_or_default())?;
        self.temporary.publish()
    }
}

/// One output's elements so far. Each string follows its length.
pub(super) struct Spool {
    pub(super) name: String,
    pub(super) dtype: DType,
    pub(super) shape: Vec<usize>,
    /// The length of the longest string.
    pub(super) most_bytes: usize,
    /// The same in characters, if every string is UTF-8.
    pub(super) most_letters: Option<usize>,
    file: Spilled,
}

impl Spool {
    fn for_each(batch: &[Named<'_>], folder: &Path) -> Vec<Self> {
        let spill = Spill::new(folder);
        batch.iter().map(|&named| Self::new(named, Spilled::new(&spill))).collect()
    }

    fn new((name, first): Named<'_>, file: Spilled) -> Self {
        Self {
            name: name.into(),
            dtype: first.dtype(),
            shape: [&[0], rows_of(first).1].concat(),
            most_bytes: 0,
            most_letters: Some(0),
            file,
        }
    }

    fn push(&mut self, tensor: &Tensor) -> Result<()> {
        let ((rows, row), dtype, first) = (rows_of(tensor), self.dtype, &self.shape[1..]);
        ensure!(
            tensor.dtype() == dtype && row == first,
            "a row is {} {row:?}, but {dtype} {first:?} in the first batch; {ADVICE}",
            tensor.dtype()
        );
        let total = self.shape[0].checked_add(rows);
        self.shape[0] = total.ok_or_else(|| Error::invalid("there are too many rows"))?;
        if dtype != DType::String {
            return self.file.write_all(tensor.bytes()?).map_err(unavailable);
        }
        for string in tensor.strings()? {
            let letters = str::from_utf8(string).ok().map(|text| text.chars().count());
            self.most_letters = self.most_letters.zip(letters).map(|(most, new)| most.max(new));
            self.most_bytes = self.most_bytes.max(string.len());
            self.file.write_all(&string.len().to_le_bytes()).map_err(unavailable)?;
            self.file.write_all(string).map_err(unavailable)?;
        }
        Ok(())
    }

    /// Writes the elements as they are.
    pub(super) fn copy_to(self, file: &mut impl Write) -> Result<()> {
        io::copy(&mut self.rewound(), file).map(drop).map_err(unavailable)
    }

    /// Writes what `convert` appends to a buffer for each element.
    pub(super) fn convert_to(
        self,
        file: &mut impl Write,
        convert: impl Fn(&[u8], &mut Vec<u8>),
    ) -> Result<()> {
        let (dtype, count) = (self.dtype, self.shape.iter().product());
        let mut copy = |mut from: BufReader<_>| {
            let (mut element, mut converted) = (vec![0; dtype.size()], Vec::new());
            for _ in 0_usize..count {
                if dtype == DType::String {
                    let mut length = [0; size_of::<usize>()];
                    from.read_exact(&mut length)?;
                    element.resize(usize::from_le_bytes(length), 0);
                }
                from.read_exact(&mut element)?;
                convert(&element, &mut converted);
                if converted.len() >= CHUNK {
                    file.write_all(&converted)?;
                    converted.clear();
                }
            }
            file.write_all(&converted)
        };
        copy(self.rewound()).map_err(unavailable)
    }

    fn rewound(self) -> BufReader<Spilled> {
        BufReader::with_capacity(CHUNK, self.file)
    }
}

/// The number of rows, and the shape of one.
fn rows_of(tensor: &Tensor) -> (usize, &[usize]) {
    tensor.shape().split_first().map_or((1, &[]), |(&rows, row)| (rows, row))
}
