//! Running the steps of one segment.

use std::sync::Arc;

use opweave_scheduler::Context;

use super::ordered::Turn;
use super::{NOT_RUNNING, Run};
use crate::base::Result;
use crate::device::{Gpu, Tape};
use crate::operator::host::{
    Caller, Frame, Inputs, Kernel, Outputs, RawInputs, States, derive_seed, fit,
};
use crate::plan::control::Flow;
use crate::plan::{Action, Source, Step, ValueId};
use crate::tensor::Tensor;

/// A tensor with one reader, which is kept out of its slot in case that is the next step.
#[derive(Default)]
struct Forwarded {
    slot: ValueId,
    tensor: Option<Tensor>,
}

impl Run {
    pub(super) fn segment(
        self: &Arc<Self>,
        number: usize,
        turn: Option<Turn>,
        context: &Context<'_>,
    ) -> Result<()> {
        let (segment, predictor) = (&self.plan.segments[number], &self.predictor);
        self.check_is_wanted(context)?;
        turn.map_or(Ok(()), |turn| turn.take(segment.steps[0]))?;
        match &segment.stretch {
            // A trace times each node.
            Some(stretch) if predictor.resources.replays && predictor.meter.is_none() => {
                self.stretch(number, stretch, context)
            }
            _ => self.steps(number, &segment.steps, None, context),
        }
    }

    /// Runs some steps of a segment. With a tape, their work for the GPU is only taken down.
    pub(super) fn steps(
        self: &Arc<Self>,
        number: usize,
        steps: &[usize],
        tape: Option<&Arc<Tape>>,
        context: &Context<'_>,
    ) -> Result<()> {
        let caller = Caller::new(&self.predictor, self.settings, Some(context));
        let caller = Caller { stopper: self.stopper.get(), ..caller };
        let (mut frame, mut forwarded) = (None, Forwarded::default());
        let mut described = RawInputs::new();
        // A GPU stays current over a row of its kernels, so that each need not switch to it and back.
        let mut entered = None;
        for &at in steps {
            if at != steps[0] {
                self.check_is_wanted(context)?;
            }
            self.note_running(number, at);
            let step = &self.plan.steps[at];
            let stream = self.first_stream + step.stream;
            let result = match &step.action {
                Action::Call(kernel, pooled) => {
                    let states = pooled.as_ref().or_else(|| self.ordered_states(at, kernel));
                    let seed = derive_seed(self.settings.seed, step.number);
                    if kernel.operator.finishes_later {
                        let caller = Caller { states, seed, stream, ..caller };
                        self.start([number, at], kernel, caller, context);
                        return self.check_is_wanted(context);
                    }
                    let frame = frame.get_or_insert_with(|| Frame::borrowing(kernel, caller));
                    if tape.is_some() {
                        frame.tape = tape.cloned();
                    }
                    if !self.gather(step, &mut frame.inputs, &mut forwarded) {
                        continue;
                    }
                    entered =
                        kernel.gpu().and_then(|gpu| entered.take().or_else(|| gpu.enter().ok()));
                    let mut slots = step.outputs.iter();
                    frame.stream = stream;
                    let called = frame.call(kernel, states, seed, &mut described, |tensor| {
                        match slots.next() {
                            Some(&slot)
                                if self.plan.reads[slot] == 1 && forwarded.tensor.is_none() =>
                            {
                                (forwarded.slot, forwarded.tensor) = (slot, Some(tensor));
                            }
                            Some(&slot) => self.store(slot, tensor),
                            None => {}
                        }
                    });
                    match kernel.gpu().filter(|_| step.signals && tape.is_none()) {
                        Some(gpu) => called.and_then(|()| gpu.signal(stream)),
                        None => called,
                    }
                }
                Action::Control(flow) => {
                    entered = None;
                    self.flow(at, flow, &mut forwarded, context)
                }
                Action::Upload(gpu) => self.copy(step, &mut forwarded, |tensor| {
                    tape.map_or_else(|| gpu.upload(tensor), |tape| tape.upload(tensor))
                }),
                Action::Transfer(from, to) => {
                    self.copy(step, &mut forwarded, |tensor| from.copy_to(to, tensor, stream))
                }
                Action::Download(gpu) => {
                    self.store_forwarded(&mut forwarded);
                    self.download([number, at], gpu, stream, context);
                    Ok(())
                }
            };
            result.unwrap_or_else(|error| self.fail(at, error));
        }
        self.store_forwarded(&mut forwarded);
        // An operator that was told to stop may have returned what it had so far.
        self.check_is_wanted(context).inspect(|()| self.note_running(number, NOT_RUNNING))
    }

    #[inline]
    fn ordered_states(&self, at: usize, kernel: &Kernel) -> Option<&Arc<States>> {
        kernel.has_ordered_state().then(|| self.states.steps.get(&at))??.0.as_ref()
    }

    /// Loads a step's inputs, or none if a failure has left one out.
    #[inline(always)]
    fn gather(&self, step: &Step, inputs: &mut Inputs, forwarded: &mut Forwarded) -> bool {
        let mut is_whole = true;
        fit(inputs, step.inputs.len(), || None);
        for (source, input) in step.inputs.iter().zip(inputs.iter_mut()) {
            match source {
                Source::Slot(slot) if *slot == forwarded.slot && forwarded.tensor.is_some() => {
                    std::mem::swap(input, &mut forwarded.tensor);
                }
                _ => {
                    *input = self.load(source);
                    is_whole &= input.is_some() || matches!(source, Source::Omitted);
                }
            }
        }
        self.store_forwarded(forwarded);
        if !is_whole {
            inputs.clear();
        }
        is_whole
    }

    #[inline(always)]
    fn store_forwarded(&self, forwarded: &mut Forwarded) {
        if forwarded.tensor.is_some()
            && let Some(tensor) = forwarded.tensor.take()
        {
            self.store(forwarded.slot, tensor);
        }
    }

    #[inline(never)]
    fn flow(
        &self,
        at: usize,
        flow: &Flow,
        forwarded: &mut Forwarded,
        context: &Context<'_>,
    ) -> Result<()> {
        let (step, mut inputs) = (&self.plan.steps[at], Inputs::new());
        if self.gather(step, &mut inputs, forwarded) {
            let outputs = self.control(at, flow, inputs, context);
            let outputs = outputs.map_err(|error| error.arising_in(|| flow.origin.clone()))?;
            step.outputs.iter().zip(outputs).for_each(|(&slot, tensor)| self.store(slot, tensor));
        }
        Ok(())
    }

    #[inline(never)]
    fn copy(
        &self,
        step: &Step,
        forwarded: &mut Forwarded,
        copy: impl Fn(&Tensor) -> Result<Tensor>,
    ) -> Result<()> {
        let mut inputs = Inputs::new();
        self.gather(step, &mut inputs, forwarded);
        for (tensor, &slot) in inputs.iter().flatten().zip(&step.outputs) {
            self.store(slot, copy(tensor)?);
        }
        Ok(())
    }

    /// Starts a download, which ends its segment and holds no thread while it waits.
    #[inline(never)]
    fn download(
        self: &Arc<Self>,
        [number, at]: [usize; 2],
        gpu: &Gpu,
        stream: usize,
        context: &Context<'_>,
    ) {
        if let Some(tensor) = self.load(&self.plan.steps[at].inputs[0]) {
            let done = self.finish_later([number, at], None, context);
            let done = move |copy: Result<Tensor>| done(copy.map(|copy| [copy].into()));
            gpu.download(&tensor, stream, &self.predictor.resources.host, Box::new(done));
        }
    }

    /// Calls a kernel that may finish later, which is a segment of its own.
    #[inline(never)]
    fn start(
        self: &Arc<Self>,
        [number, at]: [usize; 2],
        kernel: &Arc<Kernel>,
        caller: Caller<'_>,
        context: &Context<'_>,
    ) {
        let mut inputs = Inputs::new();
        if self.gather(&self.plan.steps[at], &mut inputs, &mut Forwarded::default()) {
            kernel.call_then(inputs, caller, self.finish_later([number, at], None, context));
        } else {
            self.note_running(number, NOT_RUNNING);
        }
    }

    /// Keeps a step's operation open until what this returns is given the step's outputs, or those
    /// for other slots.
    pub(super) fn finish_later(
        self: &Arc<Self>,
        [number, at]: [usize; 2],
        slots: Option<Vec<ValueId>>,
        context: &Context<'_>,
    ) -> impl FnOnce(Result<Outputs>) + Send + Sync + 'static {
        let (run, token) = (self.clone(), context.finish_later());
        move |outputs| {
            let slots = slots.as_ref().unwrap_or(&run.plan.steps[at].outputs).iter();
            match outputs {
                Ok(outputs) => {
                    slots.zip(outputs).for_each(|(&slot, tensor)| run.store(slot, tensor))
                }
                Err(error) => run.fail(at, error),
            }
            if !run.settings.is_late() {
                run.note_running(number, NOT_RUNNING);
            }
            let verdict = run.ending.verdict().map_or(Ok(()), |error| Err(error.into()));
            drop(run); // before the run can return, so that it leaves nothing behind
            token.finish(verdict);
        }
    }
}
