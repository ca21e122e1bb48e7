//! A model's files, laid out as on the Hugging Face Hub.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use opweave::Graph;
use serde::de::DeserializeOwned;

/// A folder, or `hf://OWNER/REPO`.
pub struct Model(pub PathBuf);

impl Model {
    /// The content of a file, which is downloaded if need be.
    pub fn text(&self, file: &str) -> Result<String> {
        let path = opweave::fetch(self.0.join(file))?;
        fs::read_to_string(path).with_context(|| format!("cannot read {file}"))
    }

    /// A JSON file.
    pub fn json<T: DeserializeOwned>(&self, file: &str) -> Result<T> {
        serde_json::from_str(&self.text(file)?).with_context(|| format!("cannot read {file}"))
    }

    /// The first of these ONNX files that the model has, in its `onnx` folder or at the top.
    pub fn graph(&self, files: &[&str]) -> Result<Graph> {
        let paths = files.iter().flat_map(|file| [format!("onnx/{file}"), file.to_string()]);
        let mut failures = String::new();
        for path in paths.map(|path| self.0.join(path)) {
            match opweave::fetch(&path) {
                // By its first name, so that weights in other files are downloaded too.
                Ok(_) => return Ok(Graph::load(path)?),
                Err(error) => failures += &format!("\n  {error}"),
            }
        }
        bail!("found no ONNX file:{failures}")
    }
}
