//! An event that can be waited for many times and on any thread, which cust's cannot.

use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use super::api;
use super::context::{Context, Handle};
use crate::base::Result;

pub(super) struct Event {
    raw: Handle<api::CUevent>,
    context: Arc<Context>,
}

impl Event {
    pub(super) fn new(context: &Arc<Context>) -> Result<Self> {
        Self::with_flags(context, api::CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    /// One that also notes when it is reached, which costs the device more.
    pub(super) fn timed(context: &Arc<Context>) -> Result<Self> {
        Self::with_flags(context, api::CUevent_flags::CU_EVENT_DEFAULT)
    }

    fn with_flags(context: &Arc<Context>, flags: api::CUevent_flags) -> Result<Self> {
        let (_entered, mut raw) = (context.enter()?, ptr::null_mut());
        // SAFETY: a valid place.
        context.check(unsafe { api::cuEventCreate(&mut raw, flags as u32) })?;
        Ok(Self { raw: Handle(raw), context: context.clone() })
    }

    pub(super) fn raw(&self) -> api::CUevent {
        self.raw.0
    }

    pub(super) fn record(&self, stream: api::CUstream) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: a live event. The driver checks the stream.
        self.context.check(unsafe { api::cuEventRecord(self.raw.0, stream) })
    }

    /// The context must be current.
    pub(super) fn wait(&self) -> Result<()> {
        self.context.health()?;
        // SAFETY: a live event.
        self.context.check(unsafe { api::cuEventSynchronize(self.raw.0) })
    }

    /// The time between two timed events, if both have been reached. This never blocks.
    pub(super) fn since(&self, earlier: &Self) -> Option<Duration> {
        let (_entered, mut milliseconds) = (self.context.enter().ok()?, 0.0);
        // SAFETY: live events and a valid place.
        let result =
            unsafe { api::cuEventElapsedTime(&mut milliseconds, earlier.raw.0, self.raw.0) };
        let time = Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default();
        (result == api::SUCCESS).then_some(time)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let _entered = self.context.enter_to_clean_up();
        // SAFETY: a live event. The driver keeps it until the waits that were enqueued are over.
        _ = unsafe { api::cuEventDestroy_v2(self.raw.0) };
    }
}
