//! Graphs and tensors in files, on this machine or on the Hugging Face hub.
//!
//! No reader trusts a size before it has seen the bytes, and none loads native code.

// The shared helpers serve every format, so some go unused when one is left out.
#![cfg_attr(
    not(all(feature = "hub", feature = "onnx", feature = "pipeline", feature = "tensor-files")),
    allow(dead_code)
)]

mod data_file;
mod graph_file;
mod kept;
mod location;
mod narrow;
mod numbers;
mod output_file;
mod tensor_file;
#[cfg(test)]
mod testing;

#[cfg(any(feature = "hub", feature = "tensor-files"))]
mod atomic;
#[cfg(feature = "tensor-files")]
mod job;
#[cfg(feature = "parquet")]
mod parquet;
#[cfg(any(feature = "pipeline", feature = "tensor-files"))]
mod text;

pub use data_file::DataOptions;
#[cfg(feature = "tensor-files")]
pub use job::{Job, JobEvent, JobReport, StartedJob};
pub use location::fetch;
pub use output_file::OutputFile;
#[cfg(feature = "parquet")]
pub use parquet::hide_caught_panics;

use crate::base::{Error, ErrorKind};

/// Stands in for a module whose feature is off, with functions that fail and name the feature.
macro_rules! unless_enabled {
    ($feature:literal, mod $module:ident { $(fn $name:ident($($input:ty),*) -> $output:ty;)* }) => {
        #[cfg(not(feature = $feature))]
        mod $module {
            $(pub(super) fn $name($(_: $input),*) -> crate::base::Result<$output> {
                Err(crate::base::Error::unsupported(concat!(
                    "this needs opweave's `", $feature, "` feature, which this build leaves out"
                )))
            })*
        }
    };
}

#[cfg(feature = "tensor-files")]
mod data;
unless_enabled!("tensor-files", mod data {
    fn open(&[std::path::PathBuf], &[crate::graph::Input], &crate::io::DataOptions) -> Box<dyn crate::api::reader::Stage>;
});

#[cfg(feature = "hub")]
mod hub;
unless_enabled!("hub", mod hub {
    fn fetch(&crate::io::location::HubFile) -> std::path::PathBuf;
});

#[cfg(feature = "onnx")]
mod onnx;
unless_enabled!("onnx", mod onnx {
    fn read(&crate::io::location::Location) -> crate::graph::Graph;
});

#[cfg(feature = "pipeline")]
mod pipeline;
unless_enabled!("pipeline", mod pipeline {
    fn load(&crate::io::location::Location) -> crate::graph::Graph;
});

#[cfg(feature = "tensor-files")]
mod tensors;
unless_enabled!("tensor-files", mod tensors {
    fn decode(&[u8], &str, &str, Option<&crate::graph::Input>) -> crate::tensor::Tensor;
    fn prepare(&std::path::Path, &str) -> Box<dyn crate::io::output_file::Sink>;
});

#[cfg(all(feature = "tensor-files", not(feature = "parquet")))]
fn without_parquet() -> Error {
    Error::unsupported(
        "this build leaves Parquet out; install the whole command with `cargo install --locked \
         --path engine/cli`, or in Rust turn on opweave's `parquet` feature",
    )
}

/// A failure of a disk or a server, which may pass.
fn unavailable(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unavailable, cause)
}
