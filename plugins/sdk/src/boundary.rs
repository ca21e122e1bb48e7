//! Carries errors and panics across the C boundary.
//!
//! Every `unsafe` call of a host service in this crate rests on two facts, which `SAFETY` comments
//! cite as "a live handle": the wrapper that holds a handle cannot outlive it, and the pointer
//! arguments are locals or slices that outlive the call.

use std::any::Any;
use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;
use std::{env, mem, ptr};

use opweave_abi as abi;

use crate::{Error, ErrorKind, Result};

thread_local! {
    /// Whether a panic on this thread will be caught and reported as an error.
    static GUARDED: Cell<bool> = const { Cell::new(false) };
    /// Where the latest guarded panic happened.
    static LOCATION: Cell<Option<String>> = const { Cell::new(None) };
}

/// The host's table of services, and the plugin's session. That is used only within a call, which
/// ends before the plugin's shutdown.
#[derive(Clone, Copy)]
pub(crate) struct Host {
    pub(crate) table: &'static abi::Host,
    pub(crate) link: *mut abi::Session,
}

// SAFETY: the services that take a session work from any thread.
unsafe impl Send for Host {}
// SAFETY: as above.
unsafe impl Sync for Host {}

impl std::ops::Deref for Host {
    type Target = abi::Host;

    #[inline]
    fn deref(&self) -> &abi::Host {
        self.table
    }
}

impl Host {
    /// Turns a service's status into a result.
    ///
    /// # Safety
    /// `status` is null or was just returned by this host.
    #[inline(always)]
    pub(crate) unsafe fn check(self, status: *mut abi::Status) -> Result<()> {
        // SAFETY: the caller's promise.
        if status.is_null() { Ok(()) } else { Err(unsafe { self.take_error(status) }) }
    }

    /// # Safety
    /// `status` was just returned by this host.
    #[cold]
    unsafe fn take_error(self, status: *mut abi::Status) -> Error {
        // SAFETY: the status is ours, and its message is copied before it is freed.
        unsafe {
            let kind = ErrorKind::from_code((self.status_kind)(status));
            let message = String::from_utf8_lossy((self.status_message)(status).as_bytes());
            let error = Error::new(kind, message);
            (self.status_free)(status);
            error
        }
    }

    /// Runs a callback's body, and returns its error or panic as a status.
    #[inline]
    pub(crate) fn guard(self, body: impl FnOnce() -> Result<()>) -> *mut abi::Status {
        let outer = GUARDED.replace(true);
        let result = panic::catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(from_panic);
        GUARDED.set(outer);
        match result {
            Ok(()) => ptr::null_mut(),
            // SAFETY: the host copies the message.
            Err(error) => unsafe { (self.status_new)(error.kind() as i32, text(error.message())) },
        }
    }
}

#[cold]
fn from_panic(payload: Box<dyn Any + Send>) -> Result<()> {
    let message = payload.downcast_ref::<&str>().copied();
    let message = message.or(payload.downcast_ref::<String>().map(String::as_str));
    let message = message.unwrap_or("(no message)");
    let message = match LOCATION.try_with(Cell::take).ok().flatten() {
        Some(location) => format!("panicked at {location}: {message}"),
        None => format!("panicked: {message}"),
    };
    // The payload's destructor may panic too.
    mem::forget(panic::catch_unwind(AssertUnwindSafe(|| drop(payload))));
    Err(Error::new(ErrorKind::Panic, message))
}

/// Keeps the plugin's own copy of the standard library from printing a panic that the host will
/// report anyway, unless `RUST_BACKTRACE` is `full`.
pub fn report_panics_as_errors() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        let print = panic::take_hook();
        let verbose = env::var_os("RUST_BACKTRACE").is_some_and(|value| value == "full");
        panic::set_hook(Box::new(move |info| {
            if GUARDED.get() {
                let location = info.location().map(|at| format!("{}:{}", at.file(), at.line()));
                let _ = LOCATION.try_with(|slot| slot.set(location));
            }
            if verbose || !GUARDED.get() {
                print(info);
            }
        }));
    });
}

/// Lends a string to the host.
pub(crate) fn text(text: &str) -> abi::Str {
    abi::Str::new(text.as_bytes())
}
