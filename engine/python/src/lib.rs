//! `opweave._opweave`, the native half of the Python package.
//!
//! Four rules keep it from deadlocking on the GIL, and from crashing as the interpreter exits:
//!
//! 1. A thread of the engine takes the GIL only through [`gil`], to run an operator that may block.
//!    Whatever else it has for Python goes through [`queue`] or a [`bell`].
//! 2. Whatever may wait, or takes a lock of the engine's, does so without the GIL.
//! 3. Python code is called from here only by [`gil::call`], since an exiting interpreter ends a
//!    thread by unwinding its stack. [`arrays`] calls two functions of NumPy's that run none.
//! 4. An object that the engine holds is a [`gil::Held`], which any thread may drop.

#![deny(clippy::print_stdout, clippy::print_stderr, clippy::exit)]

mod arrays;
mod attr;
mod bell;
mod call;
mod engine;
mod error;
mod gil;
mod gpu;
mod job;
mod kernel;
mod operator;
mod pending;
mod predictor;
mod queue;
mod value;
mod wait;

#[pyo3::pymodule]
mod _opweave {
    #[pymodule_export]
    use crate::arrays::Offer;
    #[pymodule_export]
    use crate::bell::Bell;
    #[pymodule_export]
    use crate::call::Call;
    #[pymodule_export]
    use crate::engine::{Engine, serve_if_worker, set_default_worker};
    #[pymodule_export]
    use crate::error::{Error, error};
    #[pymodule_export]
    use crate::gil::refuse_calls;
    #[pymodule_export]
    use crate::gpu::GpuArray;
    #[pymodule_export]
    use crate::kernel::{
        Job, is_cancelled, is_in_isolated_operator, is_in_operator, leave_operator,
    };
    #[pymodule_export]
    use crate::operator::set_script_loader;
    #[pymodule_export]
    use crate::pending::PendingRun;
    #[pymodule_export]
    use crate::predictor::Predictor;
    #[pymodule_export]
    use crate::queue::{close_log, next_record};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
