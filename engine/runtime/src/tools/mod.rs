//! Tools that use the engine from outside: checking a plugin, and benchmarks.

pub(crate) mod bench;
pub mod check;
