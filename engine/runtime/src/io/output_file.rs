//! Writing outputs to a file, at once or batch by batch.

use std::collections::HashSet;
use std::fmt;
use std::path::Path;

use super::kept::{Column, Kept};
use super::location::Location;
use super::tensors;
use crate::base::{Error, Result};
use crate::graph::ValueInfo;
use crate::tensor::{DType, Tensor, Tensors};

/// A tensor and its name.
pub(super) type Named<'a> = (&'a str, &'a Tensor);

/// The sizes of a value's nested lists.
pub(super) fn axes(tensor: &Tensor) -> &[usize] {
    if matches!(tensor.dtype(), DType::Map | DType::None) { &[] } else { tensor.shape() }
}

/// The size of the first axis, if all have the same. Otherwise a format with rows writes them as one.
pub(super) fn shared_rows(tensors: &[Named<'_>]) -> Option<usize> {
    let mut first_axes = tensors.iter().map(|(_, tensor)| axes(tensor).first());
    first_axes.next().flatten().filter(|&rows| first_axes.all(|n| n == Some(rows))).copied()
}

/// A file of one format, which has no name until it is finished.
pub(super) trait Sink: Send + Sync {
    fn append(&mut self, batch: &[Named<'_>]) -> Result<()>;

    /// Tells it beforehand what is known of its columns.
    fn declare(&mut self, _kept: &[Column], _outputs: &[ValueInfo]) {}

    /// Adds rows that start with kept columns.
    fn append_beside(&mut self, kept: &[Kept<'_>], batch: &[Named<'_>]) -> Result<()> {
        let stacked = kept.iter().map(Kept::stacked).collect::<Result<Vec<_>>>()?;
        let named = kept.iter().map(|kept| &*kept.column.name).zip(&stacked);
        self.append(&named.chain(batch.iter().copied()).collect::<Vec<_>>())
    }

    /// Takes all that the file will hold.
    fn set(&mut self, tensors: &[Named<'_>]) -> Result<()> {
        self.append(tensors)
    }

    fn finish(self: Box<Self>) -> Result<()>;
}

/// A file for outputs, which is checked before the first run and appears whole after the last.
/// Dropping it leaves nothing behind.
///
/// | Extension | Content |
/// |---|---|
/// | `.npz` | NumPy arrays that need no pickle; `bf16` is widened to `f32` |
/// | `.safetensors` | Any type but strings |
/// | `.jsonl` | An object for each position of the first axis if all tensors share it, or else one object. NaN and the infinities become strings |
/// | `.parquet` | The same rows, in which a vector is a list. It needs the feature `parquet` |
///
/// The path `-` is standard output, which gets JSON Lines as the batches come.
///
/// In JSON a sequence is an array, a map an object, and none `null`. The other formats hold a
/// sequence `y` as `y.0`, `y.1` and so on, and maps as `y.keys` with a row of `y` for each. A
/// [narrow](crate::DType::NARROW) type that a format lacks is [widened](Tensor::widened).
///
/// ```no_run
/// use opweave::{OutputFile, Tensor, Tensors};
///
/// let mut file = OutputFile::create("scores.npz")?;
/// for scores in [vec![0.9_f32, 0.1], vec![0.5]] {
///     file.append(&Tensors::from([("score", Tensor::from(scores))]))?;
/// }
/// file.finish()?;
/// # Ok::<(), opweave::Error>(())
/// ```
#[must_use = "no file appears until `write` or `finish` is called"]
pub struct OutputFile {
    location: Location,
    /// After a failure, which may have left half a batch, only the error remains.
    sink: Result<Box<dyn Sink>>,
}

impl OutputFile {
    /// Checks the extension, and that the file can be written.
    pub fn create(path: impl AsRef<Path>) -> Result<Self> {
        let location = Location::parse(path.as_ref())?;
        let sink = match &location {
            Location::Local(path) => tensors::prepare(path, &location.extension()),
            Location::Hub(_) => Err(Error::unsupported("files on the hub can only be read")),
        };
        Ok(Self { sink: Ok(sink.map_err(location.blame())?), location })
    }

    /// Writes named tensors as they are, and [finishes](Self::finish).
    pub fn write<'a>(
        mut self,
        tensors: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
    ) -> Result<()> {
        let tensors: Vec<_> = tensors.into_iter().collect();
        let mut names = HashSet::new();
        self.attempt(|sink| match tensors.iter().find(|(name, _)| !names.insert(name)) {
            Some((name, _)) => Err(Error::invalid(format_args!("`{name}` is given twice"))),
            None => sink.set(&tensors),
        })?;
        self.finish()
    }

    /// Joins a batch to the earlier ones along the first axis, on the disk. Except in `.jsonl`, its
    /// names, types and other axes must be the first batch's, and rank 0 counts as one row.
    ///
    /// After an error every call gives it again, and no file appears.
    pub fn append(&mut self, batch: &Tensors) -> Result<()> {
        let tensors: Vec<_> = batch.iter().collect();
        self.attempt(|sink| sink.append(&tensors)).map_err(|error| batch.blame(error))
    }

    /// Makes the file appear, even with no batch in it. If that fails, an existing file stays as it was.
    pub fn finish(self) -> Result<()> {
        self.sink?.finish().map_err(self.location.blame())
    }

    pub(super) fn attempt(&mut self, step: impl FnOnce(&mut dyn Sink) -> Result<()>) -> Result<()> {
        let sink = self.sink.as_mut().map_err(|error| error.clone())?;
        let result = step(&mut **sink).map_err(self.location.blame());
        result.inspect_err(|error| self.sink = Err(error.clone()))
    }
}

impl fmt::Debug for OutputFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OutputFile({})", self.location)
    }
}
