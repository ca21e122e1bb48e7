//! Batches on their way to a format that needs each array whole, and its shape first.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};

use super::blame;
use super::parts::Parts;
use super::spill::{Spill, Spilled};
use super::temporary::TemporaryFile;
use crate::base::{Error, Result, ensure, list};
use crate::io::output_file::{Named, Sink};
use crate::io::unavailable;
use crate::tensor::{DType, Tensor};

/// The size of a buffer.
const CHUNK: usize = 1 << 16;
pub(super) const ADVICE: &str = "write .jsonl, where batches may differ";

/// Gives a tensor a type that a format has, or refuses what that cannot hold.
pub(super) type Admit = fn(&str, &Tensor) -> Result<Tensor>;

pub(super) struct Format {
    pub(super) admit: Admit,
    pub(super) write: fn(&mut BufWriter<File>, Vec<Spool>) -> Result<()>,
}

pub(super) struct Archive {
    temporary: TemporaryFile,
    format: Format,
    /// `None` before the first batch.
    outputs: Option<Vec<Parts>>,
}

impl Archive {
    pub(super) fn new(temporary: TemporaryFile, format: Format) -> Self {
        Self { temporary, format, outputs: None }
    }
}

impl Sink for Archive {
    fn append(&mut self, batch: &[Named<'_>]) -> Result<()> {
        let outputs = self.outputs.get_or_insert_with(|| {
            let (spill, admit) = (Spill::new(self.temporary.folder()), self.format.admit);
            batch
                .iter()
                .map(|(name, first)| Parts::new(name, first, spill.clone(), admit))
                .collect()
        });
        let by_name: HashMap<_, _> = batch.iter().map(|named| (named.0, named)).collect();
        let find = |output: &Parts| by_name.get(output.name.as_str()).copied();
        ensure!(
            batch.len() == outputs.len() && outputs.iter().all(|output| find(output).is_some()),
            "this batch has {}, but the first has {}; {ADVICE}",
            list(batch.iter().map(|(name, _)| name)),
            list(outputs.iter().map(|output| &output.name))
        );
        for output in outputs {
            let (name, tensor) = find(output).expect("the names were compared");
            output.push(tensor).map_err(blame(name))?;
        }
        Ok(())
    }

    fn set(&mut self, tensors: &[Named<'_>]) -> Result<()> {
        let is_alone = self.outputs.is_none();
        self.append(tensors)?;
        for (output, (_, tensor)) in
            self.outputs.iter_mut().flatten().zip(tensors).filter(|_| is_alone)
        {
            output.keep_shape(tensor);
        }
        Ok(())
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        let (mut arrays, mut names) = (Vec::new(), HashSet::new());
        for output in self.outputs.into_iter().flatten() {
            arrays.extend(output.finish()?);
        }
        if let Some(Spool { name, .. }) = arrays.iter().find(|array| !names.insert(&array.name)) {
            let why = format_args!("`{name}` is an output and a part of another; write .jsonl");
            return Err(Error::invalid(why));
        }
        (self.format.write)(&mut self.temporary.file, arrays)?;
        self.temporary.publish()
    }
}

/// One array's elements so far. Each string follows its length.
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
    /// One that holds a tensor as it is, on the disk.
    pub(super) fn whole(named @ (_, tensor): Named<'_>, file: Spilled) -> Result<Self> {
        let mut array = Self::new(named, file);
        array.push(tensor)?;
        array.file.flush().map_err(unavailable)?;
        Ok(Self { shape: tensor.shape().into(), ..array })
    }

    pub(super) fn new((name, first): Named<'_>, file: Spilled) -> Self {
        Self {
            name: name.into(),
            dtype: first.dtype(),
            shape: [&[0], rows_of(first).1].concat(),
            most_bytes: 0,
            most_letters: Some(0),
            file,
        }
    }

    pub(super) fn push(&mut self, tensor: &Tensor) -> Result<()> {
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
