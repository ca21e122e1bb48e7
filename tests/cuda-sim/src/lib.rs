//! A CUDA driver for tests that interprets PTX.
//!
//! | Module | Job |
//! |---|---|
//! | `api` | The exported C functions: pointers, handles, panics |
//! | `context` | The driver's state and its lock; streams, and the waits that run their work |
//! | `clock` | Vector clocks |
//! | `memory` | Device and pinned allocations, and the bounds and order of every access to them |
//! | `ptx` | From text to decoded kernels; refuses what it does not know |
//! | `exec` | Runs a decoded kernel, a warp at a time |
//!
//! Only `api` and `memory::block` use `unsafe`, apart from one choice of vector instructions.

mod api;
mod clock;
mod context;
mod exec;
mod limits;
mod memory;
mod ptx;
mod status;

pub use api::{
    Handle, context::*, copy::*, device::*, event::*, graph::*, launch::*, memory::*, module::*,
    stream::*, text::*,
};
pub use status::Status;
