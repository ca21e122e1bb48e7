//! The engine through its Rust API.

mod batching;
mod bench;
mod budget;
mod caches;
mod calls;
mod clones;
mod common;
mod containment;
mod control;
mod graphs;
mod inference;
mod jobs;
mod loading;
mod operators;
mod ordering;
mod passes;
mod pending;
mod pool;
mod properties;
mod readers;
mod replacing;
mod rounding;
mod seeds;
mod state;
mod stopping;
mod wide;

// `clones` and `readers` take these from the crate, since the CUDA tests run them with their own.
use opweave_tests::{everywhere, threaded, with};

use self::common::{graph, register, register_fn, run, single, unary, x};

#[test]
fn resnet32_on_cloning_threads_equals_a_serial_run() {
    use opweave_tests::models::{images, resnet32};
    everywhere(|engine| clones::equal_a_serial_run(engine, resnet32(), images));
}
