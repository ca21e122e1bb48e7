//! Data sets: files that are read one record at a time.
//!
//! A [`Source`] knows a format. For each record it fills a [`Field`] for each input, and the fields
//! know the inputs' types and shapes.

mod arrays;
mod columns;
mod elements;
mod field;
mod folder;
mod format;
mod json;
mod keys;
mod lines;
mod nested;
mod objects;
#[cfg(feature = "parquet")]
mod parquet;
mod set;
mod stream;
mod table;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
mod value;

use std::collections::HashSet;
use std::fmt::Display;
use std::sync::{Arc, Mutex};

use self::field::Field;
#[cfg(feature = "parquet")]
pub(super) use self::folder::walk;
use self::nested::Entries;
pub(super) use self::nested::read as read_json;
pub(super) use self::set::{DataSet, LARGEST_COPY, Position, Record, open};
#[cfg(feature = "parquet")]
pub(super) use self::stream::Tail;
use super::DataOptions;
use super::kept::Column;
use crate::base::{Error, Result, ensure, list};
use crate::graph::Input;
use crate::tensor::{DType, Span};

/// The most bytes of one record.
const LARGEST_RECORD: usize = 256 << 20;

trait Source: Send {
    /// Fills the fields, which are empty: those of the inputs, and after them the kept ones.
    fn read(&mut self, fields: &mut [Field]) -> Result<Found>;

    /// The kept columns. `None` if it has no records to learn their types from.
    fn kept(&self) -> Option<&[Column]>;

    /// The text of the record that it has just read, if the format is text.
    fn text(&self) -> Option<String> {
        None
    }

    /// Passes over at most so many records, if it can do that without reading them, and counts them.
    #[cfg_attr(not(feature = "parquet"), expect(dead_code, reason = "no job resumes"))]
    fn skip(&mut self, _most: u64) -> u64 {
        0
    }
}

/// Where a record is, and its fault if it is bad. Reading can go on after that. `None` at the end.
type Found = Option<(Span, Result<()>)>;

/// What a job wants beyond a reader.
#[derive(Clone, Default)]
pub(super) struct Extras {
    /// The names or positions of the columns to keep.
    pub(super) keep: Vec<String>,
    /// Whether kept values stay JSON, for an output that needs no one type for them.
    pub(super) keeps_json: bool,
    /// Whether a bad first record, bytes that are no text or a stray quote spoil only one record.
    pub(super) is_job: bool,
    /// Whether it may wait for more lines of a pipe before the first record.
    pub(super) is_patient: bool,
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
    extras: Extras,
    /// The warnings so far, which a later pass does not repeat.
    warned: Arc<Mutex<HashSet<String>>>,
}

impl Request {
    fn fields(&self) -> Vec<Field> {
        self.inputs.iter().map(Field::new).collect()
    }

    /// The kept columns of a format that has only text.
    fn kept_texts(&self) -> Vec<Column> {
        self.extras.keep.iter().map(|name| Column::new(name, DType::String)).collect()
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
