//! Data sets: files that are read one record at a time.
//!
//! A [`Source`] knows a format. For each record it fills a [`Field`] for each input, and the fields
//! know the inputs' types and shapes.

mod arrays;
mod columns;
mod field;
mod folder;
mod format;
mod json;
mod lines;
mod nested;
mod objects;
mod stream;
mod table;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
mod value;

use std::collections::HashSet;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use self::field::Field;
use self::folder::Folder;
use self::nested::Entries;
pub(super) use self::nested::read as read_json;
use self::stream::Stream;
use super::DataOptions;
use super::location::Location;
use crate::api::reader::{Feed, Stage};
use crate::base::{Error, Result, ensure, list};
use crate::graph::Input;
use crate::tensor::{DType, Span, Tensor, Tensors};

/// The most bytes of one record.
const LARGEST_RECORD: usize = 256 << 20;

trait Source: Send {
    /// Fills the fields, which are empty, and says where the record is. `None` at the end.
    fn read(&mut self, fields: &mut [Field]) -> Result<Option<Span>>;
}

/// What a source is opened for.
#[derive(Clone)]
struct Request {
    /// The data set's name in messages.
    name: Arc<str>,
    /// In place of a sequence, the one item of it that a record holds.
    inputs: Vec<Input>,
    /// For each input, whether it stands for such an item.
    are_items: Vec<bool>,
    options: DataOptions,
    /// The warnings so far, which a later pass does not repeat.
    warned: Arc<Mutex<HashSet<String>>>,
}

impl Request {
    fn fields(&self) -> Vec<Field> {
        self.inputs.iter().map(Field::new).collect()
    }

    /// Tells of something that is left out or assumed.
    fn warn(&self, message: impl Display) {
        if self.warned.lock().is_ok_and(|mut warned| warned.insert(message.to_string())) {
            tracing::warn!(target: "opweave::data", "{}: {message}", self.name);
        }
    }

    fn check(&self) -> Result<()> {
        ensure!(!self.inputs.is_empty(), "there is no input to read it for");
        for input in &self.inputs {
            ensure!(
                input.shape() != Some(&[]),
                "input `{}` has rank 0, but a data set needs a first axis to put its records along",
                input.name()
            );
            ensure!(
                !input.dtype().is_container() || Entries::of(input).is_some(),
                "input `{}` does not declare what it holds",
                input.name()
            );
        }
        let DataOptions { columns, delimiter, decimal, .. } = &self.options;
        let inputs = || self.inputs.iter().map(Input::name);
        for (at, (name, _)) in columns.iter().enumerate() {
            ensure!(
                inputs().any(|input| input == name),
                "columns are given for `{name}`, but the inputs are {}",
                list(inputs())
            );
            let is_new = columns[..at].iter().all(|(earlier, _)| earlier != name);
            ensure!(is_new, "columns are given twice for `{name}`; list them with commas");
        }
        ensure!(matches!(decimal, None | Some('.' | ',')), "the decimal mark must be `.` or `,`");
        ensure!(
            delimiter.is_none_or(|c| c.is_ascii() && !"\"\r\n\0".contains(c)),
            "the delimiter must be an ASCII character, and not a quote or a line break"
        );
        Ok(())
    }
}

pub(super) fn open(path: &Path, inputs: &[Input], options: &DataOptions) -> Result<Box<dyn Stage>> {
    let location = (path.as_os_str() != "-").then(|| Location::parse(path)).transpose()?;
    let name: Arc<str> =
        location.as_ref().map_or("standard input".into(), |at| at.to_string().into());
    let is_sequence = |input: &Input| input.dtype() == DType::Sequence;
    let item = |it: &Input| if is_sequence(it) { it.part(it.item_types()) } else { it.clone() };
    let request = Request {
        name: name.clone(),
        inputs: inputs.iter().map(item).collect(),
        are_items: inputs.iter().map(is_sequence).collect(),
        options: options.clone(),
        warned: Arc::default(),
    };
    Ok(Box::new(DataSet::open(location, request).map_err(|error| error.context(name))?))
}

struct DataSet {
    request: Request,
    /// Where to open it again; `None` for a pipe.
    path: Option<PathBuf>,
    extension: String,
    source: Box<dyn Source>,
    fields: Vec<Field>,
    is_begun: bool,
}

impl DataSet {
    fn open(location: Option<Location>, request: Request) -> Result<Self> {
        request.check()?;
        let extension = location.as_ref().map(Location::extension).unwrap_or_default();
        let path = location.map(|location| location.fetch()).transpose()?;
        let source = open_source(path.as_deref(), &extension, &request)?;
        let path = path.filter(|path| path.is_file() || path.is_dir());
        let path = path.map(std::path::absolute).transpose().map_err(Error::invalid)?;
        let fields = request.fields();
        Ok(Self { request, path, extension, source, fields, is_begun: false })
    }
}

fn open_source(path: Option<&Path>, extension: &str, request: &Request) -> Result<Box<dyn Source>> {
    match path {
        Some(folder) if folder.is_dir() => Ok(Box::new(Folder::open(folder, request)?)),
        _ => format::open(Stream::open(path)?, extension, request),
    }
}

impl Stage for DataSet {
    fn next(&mut self, feed: Feed<'_>) -> Result<Option<Tensors>> {
        self.is_begun = true;
        self.fields.iter_mut().for_each(Field::clear);
        let span = self.source.read(&mut self.fields).map_err(|e| e.context(&self.request.name))?;
        let Some(span) = span else { return Ok(None) };
        let mut entries = Vec::with_capacity(self.fields.len());
        for (field, &is_item) in self.fields.iter_mut().zip(&self.request.are_items) {
            let tensor = field.tensor(&|bytes| feed.pool.storage(bytes));
            let tensor = tensor.map_err(|error| error.context(&span))?;
            let value = if is_item { Tensor::sequence(vec![tensor])? } else { tensor };
            entries.push((field.name.clone(), value));
        }
        Ok(Some(Tensors { entries, span: Some(span) }))
    }

    fn restart(&mut self, _: u64) -> Result<()> {
        if self.is_begun {
            let source = match &self.path {
                Some(path) => open_source(Some(path), &self.extension, &self.request),
                None => Err(Error::misuse(
                    "this can be read only once; save it as a file for more passes",
                )),
            };
            self.source = source.map_err(|error| error.context(&self.request.name))?;
            self.is_begun = false;
        }
        Ok(())
    }
}

fn too_large(what: &str) -> Error {
    Error::invalid(format_args!(
        "{what} is larger than {} MiB, the limit for a record",
        LARGEST_RECORD >> 20
    ))
}

/// The start of some text, for a message.
fn excerpt(text: &str) -> String {
    let shown: String = text.chars().take(40).collect();
    let more = if shown.len() < text.len() { "…" } else { "" };
    format!("`{}{more}`", shown.replace(char::is_control, " "))
}
