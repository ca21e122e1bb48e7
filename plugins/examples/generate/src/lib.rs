//! What the programs `generate` and `transcribe` share: a model's files, and the decoding loop.

mod decoding;
mod model;

use std::time::{Duration, Instant};

use opweave::RunOptions;

pub use crate::decoding::Decoding;
pub use crate::model::Model;

/// The options of a run that may take this many seconds from now.
pub fn within(seconds: Option<f64>) -> anyhow::Result<RunOptions> {
    let timeout = seconds.map(Duration::try_from_secs_f64).transpose()?;
    let mut options = RunOptions::default();
    options.deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    Ok(options)
}
