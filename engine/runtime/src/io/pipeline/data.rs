//! Constants and attributes: written out in a pipeline, or in files that it names.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use toml::Value;

use super::literal;
use super::schema::{Data, Type};
use super::source::Source;
use crate::base::{Error, Result, ensure};
use crate::graph::Attr;
use crate::io::location::Location;
use crate::io::tensors;
use crate::tensor::Tensor;

/// Keeps the content of each file that it has read, by the file's identity.
#[derive(Default)]
pub(super) struct DataReader {
    contents: HashMap<Location, Arc<[u8]>>,
    pub(super) paths: Vec<PathBuf>,
    /// What has been taken from each, so that naming a tensor again takes no more memory.
    tensors: HashMap<Location, Vec<Tensor>>,
}

impl DataReader {
    pub(super) fn constant(&mut self, source: &Source, name: &str, data: Data) -> Result<Tensor> {
        match Content::of(source, data)? {
            Content::Tensor(tensor) => Ok(tensor),
            Content::File(file) => {
                let bytes = self.read(&file)?;
                let tensor = tensors::decode(&bytes, &file.extension(), name, None);
                let tensor = tensor.map_err(file.blame())?;
                let earlier = self.tensors.entry(file.identity()).or_default();
                let same = earlier.iter().find(|&earlier| *earlier == tensor).cloned();
                earlier.extend(same.is_none().then(|| tensor.clone()));
                Ok(same.unwrap_or(tensor))
            }
        }
    }

    pub(super) fn attribute(&mut self, source: &Source, value: &Value) -> Result<Attr> {
        Ok(match value {
            Value::Boolean(value) => Attr::Bool(*value),
            Value::Integer(value) => Attr::Int(*value),
            Value::Float(value) => Attr::Float(*value),
            Value::String(text) => text.as_str().into(),
            Value::Datetime(_) => return Err(Error::invalid("a date or time must be in quotes")),
            Value::Array(values) => {
                ensure!(
                    !values.iter().any(Value::is_array),
                    "arrays cannot nest here; write a tensor as {{ type = ..., value = ... }}"
                );
                let values = values.iter().map(|value| self.attribute(source, value));
                Attr::List(values.collect::<Result<_>>()?)
            }
            Value::Table(table) => {
                let data = table.clone().try_into().map_err(|e| Error::invalid(e.message()))?;
                match Content::of(source, data)? {
                    Content::Tensor(tensor) => Attr::Tensor(tensor),
                    Content::File(file) => Attr::String(self.read(&file)?),
                }
            }
        })
    }

    fn read(&mut self, file: &Location) -> Result<Arc<[u8]>> {
        let identity = file.identity();
        if let Some(bytes) = self.contents.get(&identity) {
            return Ok(bytes.clone());
        }
        let (bytes, path) = file.read().map_err(file.blame())?;
        self.paths.push(path);
        Ok(self.contents.entry(identity).or_insert(bytes.into()).clone())
    }
}

/// Whether an attribute's value is text that could be meant as a file's name, or a list of such.
pub(super) fn looks_like_file_name(source: &Source, value: &Value) -> bool {
    let is_name = |text: &str| {
        let is_extension =
            |it: &str| it.starts_with(char::is_alphabetic) && it.chars().all(char::is_alphanumeric);
        let has_extension = text.rsplit_once('.').is_some_and(|(_, last)| is_extension(last));
        let exists =
            || matches!(source.location.sibling(text), Ok(Location::Local(it)) if it.is_file());
        has_extension && !text.contains(char::is_whitespace) || exists()
    };
    match value {
        Value::String(text) => is_name(text),
        Value::Array(values) => values.first().is_some_and(|it| looks_like_file_name(source, it)),
        _ => false,
    }
}

/// What a [`Data`] table stands for.
enum Content {
    File(Location),
    Tensor(Tensor),
}

impl Content {
    fn of(source: &Source, data: Data) -> Result<Self> {
        match data {
            Data { file: Some(path), r#type: None, shape: None, value: None } => {
                source.location.sibling(&path).map(Self::File)
            }
            Data { file: None, r#type: Some(Type(dtype)), shape, value: Some(value) } => {
                literal::tensor(dtype, shape.as_deref(), &value).map(Self::Tensor)
            }
            _ => Err(Error::invalid("give either `file` alone, or `type` and `value`")),
        }
    }
}
