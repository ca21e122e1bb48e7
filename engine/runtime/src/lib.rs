//! Runs graphs of built-in and plugin tensor operators on the CPU and on CUDA.
//!
//! An [`Engine`] owns the threads and knows the operators. It plans a [`Graph`], which is built in
//! code or [loaded](Graph::load) from an ONNX or pipeline file, into a [`Predictor`].
//!
//! ```
//! use opweave::{Config, DType, Engine, Graph, Node, Tensor};
//!
//! let engine = Engine::new(Config::from_env()?)?;
//! let predictor = engine.predictor(
//!     Graph::new()
//!         .input("x", DType::F32, ["batch"])
//!         .node(Node::new("square", "Mul").inputs(["x", "x"]))
//!         .output("y", "square"),
//! )?;
//! let outputs = predictor.run([("x", Tensor::from(vec![3.0_f32, 4.0]))])?;
//! assert_eq!(outputs["y"].data::<f32>()?, [9.0, 16.0]);
//! # Ok::<(), opweave::Error>(())
//! ```
//!
//! [`Tensor`], [`Reader`], [`Predictor::run_async`] and the [`scheduler`], which is useful alone, have
//! examples of their own. The library never prints or exits; it logs through `tracing`.
//!
//! # Operators of your own
//!
//! They come from [plugin libraries](Engine::load_plugin), or are [registered](Engine::register) by
//! the program itself. The SDK's macros need the name [`opweave_plugin`] in scope.
//!
//! ```
//! use opweave::opweave_plugin::{self, In, Out, operator};
//! use opweave::{Config, DType, Engine, Graph, Node, Tensor};
//!
//! /// Counts the words in each line.
//! #[operator(domain = "demo", pure, never_blocks)]
//! fn count_words(lines: In<str, 1>, counts: Out<i64, 1>) -> opweave_plugin::Result<()> {
//!     for (count, line) in counts.zeros([lines.len()])?.iter_mut().zip(lines.texts()?) {
//!         *count = line.split_whitespace().count() as i64;
//!     }
//!     Ok(())
//! }
//!
//! let engine = Engine::new(Config::from_env()?)?;
//! engine.register("demo", |plugin| plugin.add(count_words()))?;
//! let predictor = engine.predictor(
//!     Graph::new()
//!         .input("lines", DType::String, ["batch"])
//!         .node(Node::new("count", "demo.CountWords").inputs(["lines"]))
//!         .output("words", "count"),
//! )?;
//! let outputs = predictor.run([("lines", Tensor::from_strings(&[2], &["to be", "or not to"])?)])?;
//! assert_eq!(outputs["words"].data::<i64>()?, [2, 3]);
//! # Ok::<(), opweave::Error>(())
//! ```

#![cfg_attr(not(test), deny(clippy::print_stdout, clippy::print_stderr, clippy::exit))]

// The layers, of which each uses only those before it: base, tensor, graph, trace, device, operator,
// plan, exec, api, io, tools. `tests/layers.rs` holds that.
mod api;
mod base;
mod device;
mod exec;
mod graph;
mod io;
mod operator;
mod plan;
mod tensor;
mod tools;
mod trace;

#[doc(hidden)]
pub use api::hosted;
pub use api::{
    BatchOptions, BatchStats, Batcher, Engine, PendingAnswer, Predictor, PredictorOptions, Reader,
    RunOptions,
};
pub use base::{
    Config, Device, EngineType, Error, ErrorKind, Isolation, LogLevel, Result, Setting,
};
pub use exec::{Canceller, PendingRun};
pub use graph::{Attr, Dim, Graph, Input, Node, ValueInfo};
#[cfg(feature = "parquet")]
#[doc(hidden)]
pub use io::hide_caught_panics;
pub use io::{DataOptions, OutputFile, fetch};
#[cfg(feature = "tensor-files")]
pub use io::{Job, JobReport};
#[cfg(feature = "tensor-files")]
#[doc(hidden)]
pub use io::{JobEvent, StartedJob};
pub use operator::isolation::serve_if_worker;
#[doc(hidden)]
pub use operator::isolation::set_default_worker;
pub use operator::{AttrInfo, LoadOptions, OperatorInfo, PortInfo};
pub use opweave_plugin;
pub use opweave_scheduler::{self as scheduler, Priority};
pub use plan::GraphInfo;
pub use tensor::{DLManagedTensorVersioned, DType, Element, Tensor, Tensors, bf16, f16};
pub use tools::bench::{BenchOptions, BenchReport, OperatorTime};
#[doc(hidden)]
pub use tools::check;
