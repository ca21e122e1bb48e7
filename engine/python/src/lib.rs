//! `opweave._opweave`, the native half of the Python package.
//!
//! Three rules keep it from deadlocking on the GIL, and from crashing as the interpreter exits:
//!
//! 1. No thread of the engine ever takes the GIL. What it has for Python goes through [`queue`].
//! 2. Whatever may wait does so without the GIL.
//! 3. NumPy, `logging` and users' objects are called by the package's Python code, and not from
//!    here, since an exiting interpreter ends a daemon thread by unwinding its stack. The one
//!    exception is [`arrays`].

#![deny(clippy::print_stdout, clippy::print_stderr, clippy::exit)]

mod arrays;
mod engine;
mod error;
mod predictor;
mod queue;
mod value;
mod wait;

#[pyo3::pymodule]
mod _opweave {
    #[pymodule_export]
    use crate::arrays::Offer;
    #[pymodule_export]
    use crate::engine::{Engine, serve_if_worker, set_default_worker};
    #[pymodule_export]
    use crate::error::{Error, invalid_input, unsupported};
    #[pymodule_export]
    use crate::predictor::Predictor;
    #[pymodule_export]
    use crate::queue::{close_log, next_record};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
