//! What an embedder holds: the engine, its predictors and readers.

mod batcher;
mod call;
mod describe;
mod draw;
mod engine;
mod fork;
pub mod hosted;
mod inputs;
pub(crate) mod lengths;
mod predictor;
pub(crate) mod reader;
mod stream;

pub use self::batcher::{BatchOptions, BatchStats, Batcher, PendingAnswer};
pub use self::engine::Engine;
pub use self::predictor::{Predictor, PredictorOptions, RunOptions};
pub use self::reader::Reader;
