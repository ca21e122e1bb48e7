//! Write opweave operators in safe Rust.
//!
//! A plugin is a `cdylib` that depends on this crate alone. A whole operator is one function:
//!
//! ```
//! use opweave_plugin::{Attributes, In, Out, Result, export_plugin, operator};
//!
//! #[derive(Attributes)]
//! struct Attrs {
//!     /// The lowest score to keep.
//!     #[attr(default = 0.5)]
//!     min_score: f32,
//! }
//!
//! /// Keeps the boxes that score at least `min_score`.
//! #[operator(domain = "vision", pure, never_blocks)]
//! fn keep_boxes(attrs: &Attrs, boxes: In<f32, 2>, scores: In<f32, 1>, kept: Out<f32, 2>) -> Result<()> {
//!     let [n, width] = boxes.shape();
//!     let rows: Vec<_> = (0..n).filter(|&i| scores[[i]] >= attrs.min_score).collect();
//!     let mut kept = kept.zeros([rows.len(), width])?;
//!     for (to, from) in rows.into_iter().enumerate() {
//!         kept.row_mut(to).copy_from_slice(boxes.row(from));
//!     }
//!     Ok(())
//! }
//!
//! export_plugin!("vision", [keep_boxes]);
//! ```
//!
//! An operator that prepares its node, keeps state or has a CUDA kernel is built with [`Operator`]
//! and implements [`Kernel`] or [`StatefulKernel`]. A panic in any callback becomes an error.
//! [`testing`] runs operators under `cargo test`, without the engine.

#![cfg_attr(not(test), deny(clippy::print_stdout, clippy::print_stderr, clippy::exit))]

mod array;
mod attr;
mod attr_ref;
mod attr_serde;
mod boundary;
mod buffer;
mod call;
mod cancellation;
mod containers;
mod cuda;
mod diagnostics;
mod dtype;
mod error;
mod example;
mod file;
mod kernel;
mod later;
mod nested;
mod node;
mod older_host;
mod operator;
mod plugin;
mod rounding;
mod shared;
mod tensor;
pub mod testing;
mod typed;

pub use array::Array;
pub use attr::{Attr, AttrValue, Attributes};
pub use attr_ref::{AttrElements, AttrRef};
pub use buffer::{Buffer, Part};
pub use call::{Call, Level};
pub use cancellation::Cancellation;
pub use cuda::{Cuda, DeviceBlock, DevicePtr, Launch, Param};
pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use example::Example;
pub use file::{Bytes, FromFile, Parsed};
pub use half::{bf16, f16};
pub use kernel::{Device, Kernel, Sharing, StatefulKernel};
pub use later::Completion;
pub use nested::{Pending, Request, Value};
pub use node::{Block, Dim, Known, Node};
pub use operator::{Operator, Port};
pub use opweave_plugin_macros::{Attributes, operator};
pub use plugin::Plugin;
pub use shared::Shared;
pub use tensor::{Strings, TensorRef};
pub use typed::{In, Out, Written};

/// What the macros and the engine need. Not a stable interface.
#[doc(hidden)]
pub mod __private {
    pub use opweave_abi as abi;

    pub use crate::boundary::report_panics_as_errors;
    pub use crate::diagnostics::{DefaultValue, Export, Field, Returned};
    pub use crate::plugin::init;
    pub use crate::rounding::{narrow, widen};
    pub use crate::typed::{Argument, Cursor};

    #[inline]
    pub fn raw_call(call: &crate::Call<'_>) -> *mut abi::Call {
        call.raw
    }

    pub fn raw_node(node: &crate::Node<'_>) -> *mut abi::Node {
        node.raw
    }

    /// # Safety
    /// The description must be true.
    pub unsafe fn copy_tensor(tensor: &abi::Tensor) -> crate::Result<crate::Array> {
        // SAFETY: the caller's promise.
        crate::Array::copy(unsafe { crate::TensorRef::from_abi(tensor)? })
    }

    /// An attribute of one of the ABI's kinds.
    pub fn attr_of_kind(name: &str, kind: u32, required: bool, is_file: bool) -> crate::Attr {
        crate::Attr { kind: Some(kind), required, is_file, ..crate::Attr::tensor(name) }
    }

    pub fn error_kind(code: i32) -> crate::ErrorKind {
        crate::ErrorKind::from_code(code)
    }

    #[inline]
    pub fn dtype_to_abi(dtype: crate::DType) -> abi::DataType {
        dtype.to_abi()
    }

    #[inline(always)]
    pub fn dtype_from_abi(dtype: abi::DataType) -> Option<crate::DType> {
        crate::DType::from_abi(dtype)
    }
}

/// Exports the plugin's entry point, with its name and either a list of operators or a set-up
/// function, which runs once for each engine that loads the plugin:
///
/// ```
/// use opweave_plugin::{Call, Operator, Port, export_plugin};
///
/// export_plugin!("greeter", |plugin| {
///     let greeting = plugin.option("greeting").unwrap_or_else(|| "hello".into());
///     plugin.add(Operator::new("greeter", "Greet").output(Port::new("text")).cpu(move |_| {
///         let greeting = greeting.clone();
///         Ok(move |call: &Call| call.output_strings(0, &[], [&greeting]))
///     }))
/// });
/// ```
#[macro_export]
macro_rules! export_plugin {
    ($name:expr, [$($operator:expr),* $(,)?] $(,)?) => {
        $crate::export_plugin!($name, |plugin| {
            $($crate::__private::Export::add_to($operator, plugin)?;)*
            Ok(())
        });
    };
    ($name:expr, $function:ident $(,)?) => {
        $crate::export_plugin!($name, [$function]);
    };
    ($name:expr, $setup:expr $(,)?) => {
        #[cfg(panic = "abort")]
        compile_error!("a plugin must be built with panic = \"unwind\", or a panic kills its host");

        /// The entry point that the engine calls.
        ///
        /// # Safety
        /// Only an opweave host may call this.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn opweave_plugin_init(
            host: *const $crate::__private::abi::Host,
            loader: *mut $crate::__private::abi::Loader,
        ) -> *mut $crate::__private::abi::Status {
            let (name, version): (&str, _) = ($name, env!("CARGO_PKG_VERSION"));
            let setup: fn(&mut $crate::Plugin<'_>) -> $crate::Result<()> = $setup;
            $crate::__private::report_panics_as_errors();
            // SAFETY: the arguments come straight from the host.
            unsafe { $crate::__private::init(host, loader, name, version, setup) }
        }
    };
    ($($other:tt)*) => {
        compile_error!("write `export_plugin!(\"name\", [first_operator, second_operator]);`");
    };
}
