//! Calling a kernel once, on a frame of its own, which is on the heap if the call may finish later.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use opweave_abi as abi;

use super::frame::{Caller, Frame, Inputs, Outputs, RawInputs};
use super::kernel::Kernel;
use crate::base::Result;
use crate::trace::{GpuWork, Meter};

/// A frame on the heap (its rule 4).
pub(crate) struct Later {
    /// Both are there until it is dropped.
    frame: Option<Box<Frame<'static>>>,
    done: Option<Box<dyn FnOnce(Result<Outputs>) + Send + Sync>>,
    /// When the call began, if it is timed.
    start: Option<Instant>,
}

impl Later {
    pub(crate) fn frame(&self) -> Option<&Frame<'static>> {
        self.frame.as_deref()
    }
}

impl Drop for Later {
    fn drop(&mut self) {
        // The frame goes first, so that the call holds nothing of the plugin once it has ended.
        let result = self.frame.take().map(|mut frame| {
            if let Some((meter, start)) = frame.predictor.meter.as_ref().zip(self.start) {
                meter.finished(frame.kernel.label(), start);
            }
            let mut outputs = Outputs::new();
            frame.finish(|output| outputs.push(output)).map(|()| outputs)
        });
        if let Some((done, result)) = self.done.take().zip(result) {
            done(result);
        }
    }
}

impl Frame<'_> {
    #[cold]
    pub(super) fn invoke_timed(&self, args: &abi::RunArgs, meter: &Arc<Meter>) {
        let invoke = || self.invoke_untimed(args);
        let label = self.kernel.label();
        meter.time(label, self.kernel.operator.finishes_later, || match self.kernel.gpu() {
            Some(gpu) => gpu.time(self.stream, GpuWork::call(meter, label), &invoke),
            None => invoke(),
        });
    }
}

impl Kernel {
    /// Calls a kernel that does not finish later.
    #[inline]
    pub(crate) fn call(self: &Arc<Self>, inputs: Inputs, caller: Caller<'_>) -> Result<Outputs> {
        let (mut frame, mut outputs) = (Frame::borrowing(self, caller), Outputs::new());
        frame.inputs = inputs;
        frame.call(self, caller.states, caller.seed, &mut RawInputs::new(), |output| {
            outputs.push(output)
        })?;
        Ok(outputs)
    }

    /// Calls any kernel. `done` gets the result, perhaps later and on another thread.
    pub(crate) fn call_then(
        self: &Arc<Self>,
        inputs: Inputs,
        caller: Caller<'_>,
        done: impl FnOnce(Result<Outputs>) + Send + Sync + 'static,
    ) {
        if !self.operator.finishes_later {
            return done(self.call(inputs, caller));
        }
        let (predictor, given) =
            (Cow::Owned(caller.predictor.clone()), Cow::Owned(caller.given.to_vec()));
        let mut frame = Box::new(Frame::new(Cow::Owned(self.clone()), predictor, given, caller));
        frame.inputs = inputs;
        let began = frame.begin(caller.states);
        let cancelled = Arc::new(AtomicBool::new(false));
        if let Some(context) = caller.context.filter(|_| caller.remote.is_none()) {
            let cancelled = cancelled.clone();
            context.on_cancel(move || cancelled.store(true, Relaxed));
        }
        let later = Arc::new_cyclic(|this| {
            frame.later = Some((this.clone(), cancelled));
            let start = caller.predictor.meter.is_some().then(Instant::now);
            Later { frame: Some(frame), done: Some(Box::new(done)), start }
        });
        let Some(frame) = &later.frame else { return };
        if let Err(error) = began {
            frame.state.lock().failure = Some(error);
            return;
        }
        let (inputs, args) = &**frame.kept_args.get_or_init(|| {
            let mut inputs = RawInputs::new();
            frame.describe_inputs(&mut inputs);
            Box::new((inputs, OnceCell::new()))
        });
        frame.invoke(args.get_or_init(|| frame.args(inputs)));
        if self.is_limited() && frame.has_started_calls() {
            // They have given their results, but one that still counts as pending would cost the permit.
            _ = caller.context.map(|context| context.scope().idle().wait());
        }
    }
}
