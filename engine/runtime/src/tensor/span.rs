//! Where in a data set a record or a batch was read.

use std::fmt;
use std::sync::Arc;

use crate::base::Error;
use crate::tensor::Tensors;

/// The first and the last of some records.
#[derive(Clone)]
pub(crate) struct Span {
    first: Place,
    last: Place,
    /// How much of the data set had been read after the last, from 0 to 1.
    pub(crate) progress: Option<f32>,
}

#[derive(Clone, PartialEq)]
struct Place {
    file: Arc<str>,
    /// Such as `("line", 3)`; `None` if the record is the whole file.
    part: Option<(&'static str, u64)>,
}

impl Span {
    /// One record.
    #[cfg_attr(not(feature = "tensor-files"), allow(dead_code))]
    pub(crate) fn new(
        file: Arc<str>,
        part: Option<(&'static str, u64)>,
        progress: Option<f32>,
    ) -> Self {
        let place = Place { file, part };
        Self { first: place.clone(), last: place, progress }
    }

    /// The file of the first record, and its line or row unless it is the whole file.
    #[cfg(feature = "tensor-files")]
    pub(crate) fn place(&self) -> (&str, Option<(&'static str, u64)>) {
        (&self.first.file, self.first.part)
    }

    /// Puts the first record's line or row in front of an error.
    #[cfg(feature = "tensor-files")]
    pub(crate) fn in_file(&self, error: Error) -> Error {
        self.first.part.iter().fold(error, |it, (unit, at)| it.context(format_args!("{unit} {at}")))
    }

    /// From the start of this one to the end of `other`.
    pub(crate) fn to(&self, other: &Self) -> Self {
        Self { first: self.first.clone(), ..other.clone() }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { first, last, .. } = self;
        match (first.part, last.part) {
            _ if first == last => write!(f, "{first}"),
            (Some((unit, from)), Some((_, to))) if first.file == last.file => {
                write!(f, "{}: {unit}s {from} to {to}", first.file)
            }
            _ => write!(f, "{first} to {last}"),
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.file)?;
        self.part.map_or(Ok(()), |(unit, number)| write!(f, ": {unit} {number}"))
    }
}

impl Tensors {
    /// Says in an error where these tensors were read, if that is known.
    pub(crate) fn blame(&self, error: Error) -> Error {
        blame(self.span.as_ref(), error)
    }
}

pub(crate) fn blame(span: Option<&Span>, error: Error) -> Error {
    match span {
        Some(span) => error.for_data(span),
        None => error,
    }
}
