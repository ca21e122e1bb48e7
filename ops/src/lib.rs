//! The built-in operators of opweave: a part of ONNX, for the CPU and for CUDA.
//!
//! They use the plugin SDK and nothing else of the engine, so a plugin can do whatever they do.
//!
//! Each folder but `simd` and `support` is a family. In it an operator has a file of its own, or a row in a
//! table if it differs from its siblings only by a formula. The file declares the operator, once
//! for each range of opsets in which its ports or attributes differ, and has one shape rule that
//! serves both inference and the kernels. Tuned loops sit apart, in files that work on slices and
//! are tested without an engine. A CUDA kernel is a `.cu` file beside its operator, with the PTX
//! that `ptx.py` makes of it.
//!
//! To keep the crate small, most loops are compiled for no more than `f32`, `f64`, `i64` and `u64`,
//! and `support::wide` converts the other types.

#![cfg_attr(not(test), deny(clippy::print_stdout, clippy::print_stderr, clippy::exit))]

mod container;
mod control;
mod detection;
mod elementwise;
mod fused;
mod generate;
mod linalg;
mod loss;
mod ml;
mod movement;
mod norm;
mod quantised;
mod random;
mod recurrent;
mod reduce;
mod signal;
mod simd;
mod spatial;
mod support;
mod text;
mod transformer;
mod view;

use opweave_plugin::{Plugin, Result};
pub use simd::{SIMD_NAMES, limit_simd, simd_in_use};

/// The newest version of ONNX's own domain whose meaning the operators have been checked against.
pub const NEWEST_OPSET: i64 = 29;

/// Registers every built-in operator.
pub fn register(plugin: &mut Plugin<'_>) -> Result<()> {
    let families = [
        container::operators(),
        control::operators(),
        detection::operators(),
        elementwise::operators(),
        fused::operators(),
        generate::operators(),
        linalg::operators(),
        loss::operators(),
        ml::operators(),
        movement::operators(),
        norm::operators(),
        quantised::operators(),
        random::operators(),
        recurrent::operators(),
        reduce::operators(),
        signal::operators(),
        spatial::operators(),
        text::operators(),
        transformer::operators(),
        view::operators(),
    ];
    families.into_iter().flatten().try_for_each(|operator| plugin.add(operator))
}
