//! Noticing a cancellation from any thread of a call.

use std::marker::PhantomData;

use opweave_abi as abi;

use crate::boundary::Host;
use crate::{Call, Error, ErrorKind, Result};

/// Tells whether a call's run has been cancelled. Unlike a [`Call`], it can go into the chunks of a
/// [parallel-for](Call::parallel_for).
#[derive(Clone, Copy)]
pub struct Cancellation<'c> {
    host: Host,
    raw: *mut abi::Call,
    _call: PhantomData<&'c ()>,
}

// SAFETY: it uses one service, which works from any thread, and the call outlives it.
unsafe impl Send for Cancellation<'_> {}
// SAFETY: as above.
unsafe impl Sync for Cancellation<'_> {}

impl Call<'_> {
    /// What a long kernel checks every few milliseconds, to stop when nobody wants its result.
    #[inline]
    pub fn cancellation(&self) -> Cancellation<'_> {
        Cancellation { host: self.host, raw: self.raw, _call: PhantomData }
    }
}

impl Cancellation<'_> {
    /// Fails once the run has been cancelled, as it is at its deadline.
    pub fn check(self) -> Result<()> {
        // SAFETY: a live handle.
        match unsafe { (self.host.is_cancelled)(self.raw) } {
            0 => Ok(()),
            _ => Err(Error::new(ErrorKind::Cancelled, "the run was cancelled")),
        }
    }
}
