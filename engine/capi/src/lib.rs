//! The C interface of opweave. A test generates `include/opweave.h` from this crate.
//!
//! Each function's contract is its documentation, these rules, and that every pointer is null or
//! valid. `SAFETY` comments cite that as "the contract".
//!
#![doc = include_str!("../rules.txt")]
#![allow(clippy::missing_safety_doc, reason = "one contract covers every function")]
#![cfg_attr(not(test), deny(clippy::print_stdout, clippy::print_stderr, clippy::exit))]

mod body;
mod boundary;
mod callbacks;
mod cancel;
mod container;
mod engine;
mod log;
mod options;
mod plugin;
mod predictor;
mod push;
mod run;
mod tensor;
mod var;

pub use body::*;
pub use boundary::*;
pub use cancel::*;
pub use container::*;
pub use engine::*;
pub use log::*;
pub use plugin::*;
pub use predictor::*;
pub use push::*;
pub use run::*;
pub use tensor::*;
pub use var::*;
