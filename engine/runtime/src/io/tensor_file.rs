//! Reading a run's inputs from files.

use std::fs;
use std::io::{self, Read};
use std::path::Path;

use super::location::Location;
use super::tensors;
use crate::base::{Error, Result};
use crate::graph::Input;
use crate::tensor::Tensor;

impl Tensor {
    /// Reads the tensor for a graph's input from a file, an `hf://` path, or `-` for standard input.
    ///
    /// | Extension | Content |
    /// |---|---|
    /// | `.npy` | A NumPy array |
    /// | `.npz`, `.safetensors` | The entry with the input's name, or the only one |
    /// | `.txt` | One string for each line; a single line also serves an input of rank 0 |
    /// | `.json` | One value, for an input that is a sequence, a map or optional |
    /// | any other | One of these, recognised by its first bytes |
    ///
    /// The tensor is then [converted](Input::convert) for the input.
    pub fn load(path: impl AsRef<Path>, input: &Input) -> Result<Self> {
        let decode = |bytes: Result<Vec<u8>>, extension: &str| {
            tensors::decode(&bytes?, extension, input.name(), Some(input))
        };
        if path.as_ref().as_os_str() == "-" {
            let mut bytes = Vec::new();
            let read = io::stdin().read_to_end(&mut bytes).map_err(Error::invalid);
            return decode(read.map(|_| bytes), "").map_err(|e| e.context("standard input"));
        }
        let location = Location::parse(path.as_ref())?;
        let bytes = location.fetch().and_then(|path| fs::read(path).map_err(Error::invalid));
        decode(bytes, &location.extension()).map_err(location.blame())
    }
}
