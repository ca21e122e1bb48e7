//! The formats of tensor files, and the choice between them.

mod entries;
pub(super) mod jsonl;
pub(super) mod npy;
pub(super) mod npz;
mod parts;
pub(super) mod safetensors;
mod spill;
mod spool;
mod temporary;
#[cfg(test)]
mod tests;

use std::path::Path;

use self::spool::Archive;
pub(super) use self::temporary::TemporaryFile;
use super::output_file::Sink;
use super::{data, text};
use crate::base::{Error, Result, ensure};
use crate::graph::Input;
use crate::tensor::{DType, Tensor};

/// The extension of the binary format that starts with these bytes.
pub(super) fn recognise(bytes: &[u8]) -> Option<&'static str> {
    match bytes {
        _ if npy::recognises(bytes) => Some("npy"),
        _ if npz::recognises(bytes) => Some("npz"),
        _ if safetensors::recognises(bytes) => Some("safetensors"),
        _ => None,
    }
}

/// Whether files with this extension are text that may hold many records.
pub(super) fn holds_records(extension: &str) -> bool {
    matches!(extension, "csv" | "tsv" | "tab" | "json" | "jsonl" | "ndjson")
}

/// Reads the tensor `name` from a file's content, in the form that `input` wants, if given.
pub(super) fn decode(
    bytes: &[u8],
    extension: &str,
    name: &str,
    input: Option<&Input>,
) -> Result<Tensor> {
    let format = match extension {
        "npy" | "npz" | "safetensors" | "txt" => extension,
        _ => recognise(bytes).unwrap_or("txt"),
    };
    let is_container = |input: &Input| input.dtype().is_container();
    let tensor = match (format, input.filter(|it| is_container(it) || it.is_optional())) {
        ("npz", Some(input)) => npz::open(bytes)?.value(input),
        ("safetensors", Some(input)) => safetensors::open(bytes)?.value(input),
        ("txt", Some(input))
            if extension == "json" || is_container(input) && extension.is_empty() =>
        {
            data::read_json(&text::decode(bytes)?, input)
        }
        (_, Some(input)) if is_container(input) => Err(Error::invalid(format_args!(
            "input `{name}` is {input}, which needs a .json, .npz or .safetensors file, \
             or a data set (`--data`)"
        ))),
        ("npy", _) => npy::read(bytes),
        ("npz", _) => npz::read(bytes, name),
        ("safetensors", _) => safetensors::read(bytes, name),
        _ if input.is_some() && holds_records(extension) => Err(Error::invalid(format_args!(
            "a .{extension} file holds records, not one tensor: read it as a data set (`--data`), \
             or name it .txt to take each line as text"
        ))),
        _ => read_lines(bytes, input),
    }?;
    match input {
        Some(input) => input.convert(tensor),
        None => Ok(tensor),
    }
}

fn read_lines(bytes: &[u8], input: Option<&Input>) -> Result<Tensor> {
    if let Some(input) = input {
        ensure!(
            input.dtype() == DType::String,
            "input `{}` is {input}, which needs a .npy, .npz or .safetensors file; \
             text serves only strings",
            input.name()
        );
    }
    let text = text::decode(bytes)?.replace("\r\n", "\n");
    let lines: Vec<_> = text.split_terminator(['\n', '\r']).collect();
    match input {
        Some(input @ Input { name, .. }) if input.shape() == Some(&[]) => {
            let found = lines.len();
            ensure!(found == 1, "input `{name}` takes a single line, but there are {found}");
            Tensor::from_strings(&[], &lines)
        }
        _ => Tensor::from_strings(&[lines.len()], &lines),
    }
}

/// Puts a tensor's name in front of an error.
pub(super) fn blame(name: &str) -> impl Fn(Error) -> Error {
    move |error| error.context(format_args!("`{name}`"))
}

/// Checks that a file can be written, without leaving a trace.
pub(super) fn prepare(path: &Path, extension: &str) -> Result<Box<dyn Sink>> {
    Ok(match extension {
        "npz" => Box::new(Archive::new(TemporaryFile::new(path)?, npz::FORMAT)),
        "safetensors" => Box::new(Archive::new(TemporaryFile::new(path)?, safetensors::FORMAT)),
        "jsonl" => Box::new(jsonl::Objects::File(TemporaryFile::new(path)?)),
        "" if path.as_os_str() == "-" => Box::new(jsonl::Objects::standard_output()?),
        #[cfg(feature = "parquet")]
        "parquet" => Box::new(super::parquet::Writer::new(TemporaryFile::new(path)?)),
        #[cfg(not(feature = "parquet"))]
        "parquet" => return Err(super::without_parquet()),
        _ => {
            let why = "an output file must end in .npz, .safetensors, .jsonl or .parquet, and a job's folder in /";
            return Err(Error::invalid(why));
        }
    })
}
