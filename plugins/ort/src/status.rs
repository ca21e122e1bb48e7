//! `OrtStatus`, and the result of a library's callback.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char};
use std::{fmt, ptr};

use opweave_plugin::{Error, ErrorKind, Result};

use crate::exception;

const FAIL: i32 = 1;
const INVALID_ARGUMENT: i32 = 2;
const NO_SUCH_FILE: i32 = 3;
const NOT_IMPLEMENTED: i32 = 9;

thread_local! {
    /// The latest status of an unserved entry, until the library shows that it has seen it.
    static UNSEEN: Cell<Option<(usize, Box<Error>)>> = const { Cell::new(None) };
}

pub(crate) struct Status {
    code: i32,
    kind: ErrorKind,
    message: CString,
}

impl Status {
    #[cold]
    fn of(error: &Error) -> Box<Self> {
        // Libraries tell an absent attribute by `FAIL`, and a short buffer by `INVALID_ARGUMENT`.
        let code = match error.kind() {
            ErrorKind::Misuse => INVALID_ARGUMENT,
            ErrorKind::Unsupported => NOT_IMPLEMENTED,
            _ => FAIL,
        };
        Box::new(Self { code, kind: error.kind(), message: c_string(error.message().as_bytes()) })
    }
}

/// Runs the body of an entry.
#[inline(always)]
pub(crate) fn serve(body: impl FnOnce() -> Result<()>) -> Option<Box<Status>> {
    body().err().map(|error| Status::of(&error))
}

pub(crate) fn unserved(what: fmt::Arguments<'_>) -> Box<Status> {
    let error = Error::unsupported(format_args!("it calls {what}, which opweave does not serve"));
    let status = Status::of(&error);
    _ = UNSEEN.try_with(|it| it.set(Some((ptr::from_ref(&*status).addr(), Box::new(error)))));
    status
}

/// Calls a function of the library that returns no status. It fails if that throws, or ignores the
/// refusal of an unserved entry.
///
/// # Safety
/// As for [`exception::catch`].
#[inline]
pub(crate) unsafe fn call(function: *const (), arguments: [*const (); 4]) -> Result<*const ()> {
    // SAFETY: the caller's promise.
    let result = unsafe { exception::catch(function, arguments) };
    UNSEEN.try_with(Cell::take).ok().flatten().map_or(result, |(_, error)| Err(*error))
}

/// Calls one that returns a status.
///
/// # Safety
/// As for [`exception::catch`].
#[inline]
pub(crate) unsafe fn call_for_status(function: *const (), arguments: [*const (); 4]) -> Result<()> {
    // SAFETY: the caller's promise.
    let status = unsafe { call(function, arguments)? }.cast::<Status>().cast_mut();
    if status.is_null() {
        return Ok(());
    }
    // SAFETY: only this module makes a status, and the library has given it up.
    let status = unsafe { Box::from_raw(status) };
    Err(Error::new(status.kind, status.message.to_string_lossy().trim_end()))
}

/// The bytes up to the first zero.
pub(crate) fn c_string(bytes: &[u8]) -> CString {
    CString::new(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).unwrap_or_default()
}

/// A string from the library.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Text(*const c_char);

impl Text {
    /// # Safety
    /// It must be null or a C string, which outlives every use of the result.
    pub(crate) unsafe fn new(text: *const c_char) -> Self {
        Self(text)
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: by the API, or by the promise to `new`.
        if self.0.is_null() { b"" } else { unsafe { CStr::from_ptr(self.0) }.to_bytes() }
    }
}

impl fmt::Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&String::from_utf8_lossy(self.bytes()))
    }
}

entries! {
    plain:
    fn CreateStatus(code: i32, message: Text) -> Box<Status> {
        let kind = match code {
            NO_SUCH_FILE => ErrorKind::Unavailable,
            NOT_IMPLEMENTED => ErrorKind::Unsupported,
            _ => ErrorKind::InvalidInput,
        };
        Box::new(Status { code, kind, message: c_string(message.bytes()) })
    }

    fn GetErrorCode(status: Option<&Status>) -> i32 {
        status.map_or(0, |status| status.code)
    }

    fn GetErrorMessage(status: Option<&Status>) -> *const c_char {
        status.map_or(c"", |status| &status.message).as_ptr()
    }

    fn ReleaseStatus(status: Option<Box<Status>>) {
        let address = status.as_deref().map_or(0, |status| ptr::from_ref(status).addr());
        _ = UNSEEN.try_with(|it| it.set(it.take().filter(|(unseen, _)| *unseen != address)));
    }
}
