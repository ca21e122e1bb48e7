//! The C ABI between opweave and its operator plugins.
//!
//! Rust authors want the `opweave-plugin` crate, which wraps all of this in safe types. C authors
//! include `include/opweave_plugin.h`, which a test generates from this crate. The rules that hold
//! for every item are at the top of that header:
//!
#![doc = include_str!("../rules.txt")]
#![no_std]

#[cfg(not(all(target_pointer_width = "64", target_endian = "little")))]
compile_error!("opweave supports 64-bit little-endian targets only");

mod containers;
mod cuda;
mod data;
mod host;
mod operator;

pub use containers::*;
pub use cuda::*;
pub use data::*;
pub use host::*;
pub use operator::*;

/// Differs between versions that cannot work together.
pub const ABI_MAJOR: u32 = 1;
/// Rises when something is added. Any two minor versions work together.
pub const ABI_MINOR: u32 = 1;

/// The type of `opweave_plugin_init`, the one symbol that a plugin exports.
///
/// It is called once for each engine that loads the plugin, perhaps on several threads at once, so
/// what belongs to one engine goes in the contexts, not in globals. It calls `describe_plugin`,
/// then `register_operator` for each operator. If it fails, nothing is registered. `host` lives as
/// long as the process; `loader` lives until the function returns.
pub type PluginInit = unsafe extern "C" fn(host: *const Host, loader: *mut Loader) -> *mut Status;
