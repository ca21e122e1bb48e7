//! Runs custom-operator libraries that were built for ONNX Runtime, without ONNX Runtime.
//!
//! Such a library reaches its engine through one table of functions, `OrtApi`. This crate fills that
//! table with *entries* on top of the SDK, and makes an operator of each name that the library adds.
//!
//! An entry's contract is that of ONNX Runtime's C API: its handles are live, and its pointers are
//! valid for what it reads or writes. `SAFETY` comments cite that as "the API".

#![deny(clippy::print_stdout, clippy::print_stderr, clippy::exit)]

#[macro_use]
mod table;

mod attrs;
mod context;
mod custom_op;
mod exception;
mod inference;
mod info;
mod log;
mod memory;
mod operator;
mod registration;
mod shape;
mod status;
mod value;

pub use info::OUTPUT_TYPES;
pub use log::Log;
pub use registration::{RegisterCustomOps, register};
pub use table::api_base;
