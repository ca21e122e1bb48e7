//! The text of a pipeline file, and errors that point into it.

use std::ops::Range;
use std::path::PathBuf;

use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, Deserializer};

use super::schema::Pipeline;
use crate::base::{Error, Result};
use crate::io::location::Location;
use crate::io::text;

const VERSION: i64 = 1;

pub(super) struct Source {
    pub(super) location: Location,
    pub(super) path: PathBuf,
    text: String,
}

impl Source {
    pub(super) fn read(location: &Location) -> Result<Self> {
        let (bytes, path) = location.read().map_err(location.blame())?;
        Ok(Self {
            text: text::decode(&bytes).map_err(location.blame())?,
            location: location.clone(),
            path,
        })
    }

    pub(super) fn parse(&self) -> Result<Pipeline> {
        let malformed = |error: toml::de::Error| {
            self.locate(Error::invalid(error.message()), error.span().unwrap_or_default())
        };
        let table = DeTable::parse(&self.text).map_err(malformed)?;
        self.check_version(table.get_ref())?;
        Pipeline::deserialize(Deserializer::from(table)).map_err(malformed)
    }

    /// Puts the file, and the line that holds `item`, in front of an error.
    fn blame<T>(&self, item: &Spanned<T>) -> impl Fn(Error) -> Error + Copy {
        move |error| self.locate(error, item.span())
    }

    /// Like [`blame`](Self::blame), and then says what the key names.
    pub(super) fn blame_key(
        &self,
        what: &str,
        key: &Spanned<String>,
    ) -> impl Fn(Error) -> Error + Copy {
        move |error| self.blame(key)(error.context(format_args!("{what} `{}`", key.get_ref())))
    }

    fn check_version(&self, table: &DeTable<'_>) -> Result<()> {
        let Some(version) = table.get("version") else {
            let missing = format!("a pipeline must start with `version = {VERSION}`");
            return Err(Error::invalid(missing).context(&self.location));
        };
        let number = version.get_ref().as_integer();
        match number.and_then(|number| i64::from_str_radix(number.as_str(), number.radix()).ok()) {
            Some(VERSION) => Ok(()),
            Some(newer @ VERSION..) => Err(Error::unsupported(format_args!(
                "this pipeline has version {newer}, and needs a newer opweave: \
                 this one reads version {VERSION}"
            ))),
            _ => Err(Error::invalid(format_args!("`version` must be the integer {VERSION}"))),
        }
        .map_err(self.blame(version))
    }

    /// An empty span at the start stands for the whole file.
    fn locate(&self, error: Error, span: Range<usize>) -> Error {
        match span.end {
            0 => error.context(&self.location),
            _ => error.context(text::line_at(&self.text, span.start)).context(&self.location),
        }
    }
}
