//! The host's side of the operator ABI.
//!
//! A handle is a pointer to one of the host's own structs. Each service is an `unsafe` function whose
//! contract is the ABI's: its handle is live and its pointers are valid. `SAFETY` comments in these
//! modules cite that as "the ABI".

mod blocks;
mod call;
mod callees;
mod containers;
#[cfg(feature = "cuda")]
mod cuda;
mod expected;
mod frame;
mod gpu;
mod kernel;
mod loading;
mod nested;
mod node;
pub(crate) mod raw;
mod remote;
mod services;
mod settings;
mod states;
mod timeout;

use std::ffi::c_void;
use std::panic::{self, AssertUnwindSafe};
use std::sync::OnceLock;
use std::{fmt, ptr};

use opweave_abi as abi;

pub(crate) use self::blocks::SharedBlocks;
pub(crate) use self::call::Later;
pub(crate) use self::frame::{Caller, Frame, Inputs, Outputs, RawInputs, derive_seed, fit};
pub(crate) use self::kernel::Kernel;
pub(crate) use self::loading::Loading;
pub(crate) use self::nested::Request;
pub(crate) use self::node::{Known, NodeSpec, Planning};
pub(crate) use self::remote::Remote;
pub(crate) use self::settings::{PredictorSettings, RunSettings};
pub(crate) use self::states::States;
pub(crate) use self::timeout::Stopper;
use crate::base::{Error, ErrorKind, Result, log_safely};
use crate::operator::Session;

static TABLE: abi::Host = abi::Host {
    size: size_of::<abi::Host>() as u64,
    abi_major: abi::ABI_MAJOR,
    abi_minor: abi::ABI_MINOR,
    describe_plugin: loading::describe_plugin,
    register_operator: loading::register_operator,
    option: loading::option,
    session: loading::session,
    extension,
    log,
    status_new,
    status_kind,
    status_message,
    status_free,
    infer_output: node::infer_output,
    block_new: blocks::block_new,
    block_free: blocks::block_free,
    release_input: node::release_input,
    output: services::output,
    output_reuse: services::output_reuse,
    output_value: services::output_value,
    scratch: services::scratch,
    value_of_input: services::value_of_input,
    value_new: services::value_new,
    value_view: services::value_view,
    value_tensor: services::value_tensor,
    value_release: services::value_release,
    parallel_for: services::parallel_for,
    thread_budget: services::thread_budget,
    call_start: nested::call_start,
    call_wait: nested::call_wait,
    defer: services::defer,
    complete: services::complete,
    end_of_data: services::end_of_data,
    is_cancelled: services::is_cancelled,
    on_cancel: services::on_cancel,
    time_left: services::time_left,
    seed: services::seed,
    run_seed: services::run_seed,
    secret_option: loading::secret_option,
    block_share: blocks::block_share,
    block_find: blocks::block_find,
};

/// What a status handle points at.
struct Status {
    error: Error,
    text: String,
}

/// Runs a service and returns its status. A panic must not reach the plugin, where it would abort.
#[inline]
pub(crate) fn serve(service: impl FnOnce() -> Result<()>) -> *mut abi::Status {
    let panicked = |_| Err(Error::new(ErrorKind::Panic, "a service of the engine panicked"));
    let result = panic::catch_unwind(AssertUnwindSafe(service)).unwrap_or_else(panicked);
    result.map_or_else(to_status, |()| ptr::null_mut())
}

#[cold]
fn to_status(error: Error) -> *mut abi::Status {
    Box::into_raw(Box::new(Status { text: error.to_string(), error })).cast()
}

/// Takes over what a callback returned.
///
/// # Safety
/// `status` is null or a status of this host that nobody else will use.
#[inline]
unsafe fn to_result(status: *mut abi::Status) -> Result<()> {
    if status.is_null() {
        return Ok(());
    }
    // SAFETY: the caller's promise.
    Err(unsafe { Box::from_raw(status.cast::<Status>()) }.error)
}

/// Logs the failure of a callback that has no caller to report to.
///
/// # Safety
/// As for `to_result`.
pub(crate) unsafe fn log_failure(status: *mut abi::Status, whose: impl fmt::Display) {
    // SAFETY: the caller's promise.
    if let Err(error) = unsafe { to_result(status) } {
        write_log(abi::LOG_ERROR, &format!("{whose} failed while cleaning up: {error}"));
    }
}

unsafe extern "C" fn status_new(kind: i32, message: abi::Str) -> *mut abi::Status {
    // SAFETY: the ABI.
    to_status(Error::new(ErrorKind::from_code(kind), unsafe { raw::text(message) }))
}

unsafe extern "C" fn status_kind(status: *const abi::Status) -> i32 {
    // SAFETY: the ABI.
    unsafe { status.cast::<Status>().as_ref() }.map_or(0, |status| status.error.kind() as i32)
}

unsafe extern "C" fn status_message(status: *const abi::Status) -> abi::Str {
    // SAFETY: the ABI.
    let status = unsafe { status.cast::<Status>().as_ref() };
    abi::Str::new(status.map_or("", |status| &status.text).as_bytes())
}

unsafe extern "C" fn status_free(status: *mut abi::Status) {
    // SAFETY: the ABI.
    drop(unsafe { to_result(status) });
}

unsafe extern "C" fn extension(_: *mut abi::Session, name: abi::Str) -> *const c_void {
    // SAFETY: the ABI.
    match unsafe { name.as_bytes() } {
        name if name == abi::CONTAINERS_EXTENSION.as_bytes() => {
            ptr::from_ref(&containers::TABLE).cast()
        }
        #[cfg(feature = "cuda")]
        name if name == abi::CUDA_EXTENSION.as_bytes() => ptr::from_ref(&cuda::TABLE).cast(),
        _ => ptr::null(),
    }
}

unsafe extern "C" fn log(session: *mut abi::Session, level: u32, message: abi::Str) {
    // SAFETY: the ABI.
    let (session, message) = unsafe { (session.cast::<Session>().as_ref(), raw::text(message)) };
    let plugin = session.and_then(|session| session.name.as_deref()).unwrap_or("built-in");
    write_log(level, &format!("{plugin}: {message}"));
}

/// In a worker process: what takes the log to the host.
pub(crate) static LOG_RELAY: OnceLock<Box<Relay>> = OnceLock::new();

type Relay = dyn Fn(u32, &str) + Send + Sync;

/// Logs for a plugin, at one of the ABI's levels.
pub(crate) fn write_log(level: u32, line: &str) {
    log_safely(|| match (LOG_RELAY.get(), level) {
        (Some(relay), _) => relay(level, line),
        (None, abi::LOG_ERROR) => tracing::error!(target: "opweave::plugin", "{line}"),
        (None, abi::LOG_WARN) => tracing::warn!(target: "opweave::plugin", "{line}"),
        (None, abi::LOG_INFO) => tracing::info!(target: "opweave::plugin", "{line}"),
        (None, _) => tracing::debug!(target: "opweave::plugin", "{line}"),
    });
}
