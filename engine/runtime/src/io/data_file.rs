//! Reading a data set from a file or a folder.

use std::path::Path;

use super::data;
use crate::api::{Engine, Reader};
use crate::base::Result;
use crate::graph::Input;

/// What [`Reader::open`] cannot tell from a data set itself.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DataOptions {
    /// An input's name, and the columns, keys or arrays that fill it. These are separated by commas,
    /// and each is a name, a position from 1, or an inclusive range such as `a..d`, `2..5` or `2..`.
    /// A name with dots reaches into JSON objects and Parquet structs.
    pub columns: Vec<(String, String)>,
    /// In place of the extension: `txt`, `csv`, `tsv`, `jsonl`, `parquet`, `npy`, `npz` or `safetensors`.
    pub format: Option<String>,
    /// What separates a table's cells.
    pub delimiter: Option<char>,
    /// A table's decimal mark: `.` or `,`.
    pub decimal: Option<char>,
    /// Whether a table has a row of names.
    pub header: Option<bool>,
    /// The encoding of text without a byte order mark, such as `windows-1252`, in place of UTF-8.
    pub encoding: Option<String>,
    /// The optional inputs that are left at their defaults. An unused column with such a name is an
    /// error, since it may be meant for that input.
    pub unfed_inputs: Vec<String>,
}

impl Reader {
    /// Streams records from a file, a folder, an `hf://` path, or `-` for standard input. A record
    /// has a tensor for each of `inputs`, with its type, and its shape less the first axis.
    ///
    /// | Data set | A record is |
    /// |---|---|
    /// | `.txt` | A line |
    /// | `.csv`, `.tsv`, `.parquet` | A row |
    /// | `.jsonl` | An object |
    /// | `.npy`, `.npz`, `.safetensors` | A position of the arrays' first axis |
    /// | A folder | A file's `content` and `name` |
    ///
    /// For a sequence, a record has a sequence of one item. For a map it has a whole map.
    ///
    /// Columns, keys and arrays match inputs by name. A pipe can be read only once.
    ///
    /// ```no_run
    /// use opweave::{Config, DataOptions, Engine, Graph, Reader};
    ///
    /// let engine = Engine::new(Config::from_env()?)?;
    /// let predictor = engine.predictor(Graph::load("iris.onnx")?)?;
    /// let mut options = DataOptions::default();
    /// options.columns.push(("x".into(), "sepal_length..petal_width".into()));
    /// for batch in Reader::open(&engine, "iris.csv", predictor.inputs(), &options)?.batch(64) {
    ///     println!("{:?}", predictor.run(batch?)?);
    /// }
    /// # Ok::<(), opweave::Error>(())
    /// ```
    pub fn open(
        engine: &Engine,
        path: impl AsRef<Path>,
        inputs: &[Input],
        options: &DataOptions,
    ) -> Result<Self> {
        Self::open_all(engine, [path], inputs, options)
    }

    /// Like [`open`](Self::open), for several files one after another. Each has its own header, and
    /// may have its own format. All but pipes are checked before the first record is read.
    pub fn open_all(
        engine: &Engine,
        paths: impl IntoIterator<Item: AsRef<Path>>,
        inputs: &[Input],
        options: &DataOptions,
    ) -> Result<Self> {
        let paths: Vec<_> = paths.into_iter().map(|path| path.as_ref().into()).collect();
        Ok(Self::over(engine, data::open(&paths, inputs, options)?))
    }
}
