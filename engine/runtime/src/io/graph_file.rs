//! Loading a graph by its file's extension.

use std::path::Path;

use super::location::Location;
use super::{onnx, pipeline};
use crate::base::{Error, Result};
use crate::graph::Graph;

impl Graph {
    /// Reads an ONNX model (`.onnx`) or a pipeline (`.toml`), with the files that it names.
    /// `hf://OWNER/REPO[@REVISION]/FILE` names a file on the Hugging Face hub, which is
    /// downloaded unless it is cached.
    ///
    /// This never loads native code. Operators are looked up when a predictor is made, which is
    /// also when a model is refused for all that it has and the engine does not support.
    ///
    /// ```no_run
    /// let graph = opweave::Graph::load("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx")?;
    /// assert_eq!(graph.inputs()[0].name(), "input_ids");
    /// # Ok::<(), opweave::Error>(())
    /// ```
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let location = Location::parse(path.as_ref())?;
        match GraphFormat::of(&location)? {
            GraphFormat::Onnx => onnx::read(&location).map_err(location.blame()),
            GraphFormat::Pipeline => pipeline::load(&location),
        }
    }
}

pub(super) enum GraphFormat {
    Onnx,
    Pipeline,
}

impl GraphFormat {
    pub(super) fn of(location: &Location) -> Result<Self> {
        match location.extension().as_str() {
            "onnx" => Ok(Self::Onnx),
            "toml" => Ok(Self::Pipeline),
            "ort" => Err(Error::unsupported(
                "ONNX Runtime's own format is not supported; use the .onnx file that it was made from",
            ).context(location)),
            _ => Err(Error::invalid("a graph's file must end in .onnx or .toml").context(location)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::io::testing::assert_refused;

    #[test]
    fn an_unknown_extension_is_refused() {
        assert_refused(Graph::load("model.pt"), "model.pt: a graph's file must end in .onnx or");
        assert!(Graph::load("model.ort").unwrap_err().message().contains("use the .onnx file"));
    }

    #[test]
    fn a_missing_file_or_feature_is_named() {
        let features = [
            ("missing.ONNX", cfg!(feature = "onnx"), "`onnx` feature"),
            ("missing.Toml", cfg!(feature = "pipeline"), "`pipeline` feature"),
        ];
        for (file, enabled, feature) in features {
            let missing = format!("{file}: No such file");
            assert_refused(Graph::load(file), if enabled { &missing } else { feature });
        }
    }
}
