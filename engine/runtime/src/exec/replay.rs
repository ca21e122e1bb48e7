//! Running a stretch of work for a GPU, by replaying its spans where their shapes repeat.
//!
//! A span is recorded by calling its kernels in a run of their own, in which launches are only taken
//! down. Nothing is enqueued there, so whenever a recording or a replay fails to start, the real run can
//! call the kernels as usual, and report what is wrong.

use std::sync::Arc;
use std::thread;

use opweave_scheduler::Context;

use super::Run;
use crate::base::{Error, Result};
use crate::device::{Delivery, Done, Feed, Gpu, Tape};
use crate::plan::{Choice, Replay, Source, Span, Stretch, ValueId};
use crate::tensor::memory::Hoard;
use crate::tensor::{Tensor, outside_pools};

/// The most bytes of one input in a signature.
const MOST_COMPARED: usize = 4096;
/// Copying this many bytes within the device takes about as long as enqueueing a launch.
const BYTES_PER_LAUNCH: usize = 2 << 20;

impl Run {
    #[inline(never)]
    pub(super) fn stretch(
        self: &Arc<Self>,
        number: usize,
        stretch: &Stretch,
        context: &Context<'_>,
    ) -> Result<()> {
        let mut left = &self.plan.segments[number].steps[..];
        for span in stretch.spans(&self.plan).iter() {
            let (before, rest) = left.split_at(span.steps.start - left[0]);
            let (own, after) = rest.split_at(span.steps.len());
            self.steps(number, before, None, context)?;
            self.check_is_wanted(context)?;
            self.note_running(number, own[0]);
            if self.replay(number, &stretch.gpu, span, context).is_none() {
                self.steps(number, own, None, context)?;
                if !own.iter().all(|&at| self.plan.steps[at].can_be_recorded()) {
                    stretch.cut_again();
                }
            }
            left = after;
        }
        self.steps(number, left, None, context)
    }

    /// `None` leaves the slots as they were.
    fn replay(
        self: &Arc<Self>,
        number: usize,
        gpu: &Arc<Gpu>,
        span: &Span,
        context: &Context<'_>,
    ) -> Option<()> {
        let inputs = span.inputs.iter().map(|input| self.peek(input.slot));
        let inputs = inputs.collect::<Option<Vec<_>>>()?;
        let fed = span.inputs.iter().zip(&inputs).filter(|(input, _)| input.on_device.is_some());
        let fed: Vec<_> =
            fed.map(|(_, it)| gpu.resident(it).unwrap_or_else(|| it.clone())).collect();
        let feed =
            |it| if Tensor::is_on_host(it) { Feed::FromHost(it) } else { Feed::FromDevice(it) };
        let feeds: Vec<_> = fed.iter().map(feed).collect();
        let signature = signature(span, &inputs, &fed)?;
        let replay = match span.choose(&signature) {
            Choice::Call => return None,
            Choice::Replay(replay) => replay,
            Choice::Record => {
                let recorded = self.record(number, gpu, span, (&inputs, &feeds), context);
                // A run that is stopped says nothing about the next.
                self.check_is_wanted(context).ok()?;
                let steps = span.recorded.len();
                _ = recorded
                    .as_ref()
                    .inspect(|_| tracing::debug!("{steps} steps were recorded as a CUDA graph"));
                let refused = |error: &Error| tracing::debug!("nothing was recorded: {error}");
                span.keep(signature, recorded.inspect_err(refused).ok())?
            }
        };
        let host = &self.predictor.resources.host;
        // The caller may want to write to an output, so it must not share the recording's.
        let own = |(&(slot, _), tensor): (&(ValueId, u32), &Option<Tensor>)| {
            let is_output = |(_, it): &(_, Source)| matches!(it, Source::Slot(it) if *it == slot);
            match tensor {
                Some(it) if self.plan.outputs.iter().any(is_output) => {
                    it.copy_in(|bytes| host.storage(bytes)).ok().map(Some)
                }
                other => Some(other.clone()),
            }
        };
        let on_host =
            span.outputs.iter().zip(&replay.on_host).map(own).collect::<Option<Vec<_>>>()?;
        let started = |on_device: Vec<Tensor>| {
            span.inputs.iter().for_each(|input| self.skip_reads(input.slot, input.reads));
            let mut on_device = on_device.into_iter();
            for (&(slot, reads), on_host) in span.outputs.iter().zip(on_host) {
                let tensor = on_host.or_else(|| on_device.next());
                tensor.into_iter().for_each(|tensor| self.store_for(reads, slot, tensor));
            }
            let is_caller = self.caller.get() == Some(&thread::current().id());
            (!span.downloads.is_empty()).then(|| (self.arrive(number, span, context), is_caller))
        };
        // SAFETY: the signature, which has the types, shapes and places, is that of the recording.
        let replayed = unsafe { replay.recording.replay(self.first_stream, &feeds, host, started) };
        let give_up = |error| {
            tracing::info!("a replay failed, so its kernels are launched one by one: {error}");
            span.give_up();
        };
        replayed.map_err(give_up).ok()
    }

    /// Keeps the operation open until what this returns is given a span's downloads.
    fn arrive(self: &Arc<Self>, number: usize, span: &Span, context: &Context<'_>) -> Done {
        let slots = span.downloads.iter().map(|&at| self.plan.steps[at].outputs[0]).collect();
        let done = self.finish_later([number, span.downloads[0]], Some(slots), context);
        Box::new(move |tensors| done(tensors.map(Into::into)))
    }

    #[cold]
    fn record(
        &self,
        number: usize,
        gpu: &Arc<Gpu>,
        span: &Span,
        (inputs, feeds): (&[Tensor], &[Feed<'_>]),
        context: &Context<'_>,
    ) -> Result<Replay> {
        let (plan, states, predictor) =
            (self.plan.clone(), self.states.clone(), self.predictor.clone());
        let (run, (tape, stand_ins)) = (
            Self::new(plan, states, predictor, self.settings, false, vec![]),
            Tape::new(gpu, feeds)?,
        );
        for (input, tensor) in span.inputs.iter().zip(inputs) {
            // A copy, since an output may be a view of it, and its memory may be lent.
            let copy = input.is_read_on_host.then(|| tensor.copy_in(outside_pools)).transpose()?;
            run.store(input.slot, copy.unwrap_or_else(|| tensor.released()));
        }
        let on_device = span.inputs.iter().filter_map(|input| input.on_device);
        on_device.zip(stand_ins).for_each(|(slot, stand_in)| run.store(slot, stand_in));
        let tape = Arc::new(tape);
        run.outcome(run.steps(number, &span.recorded, Some(&tape), context).map_err(Into::into))?;

        let steps = &self.plan.steps[span.steps.clone()];
        let refuse = |why| Err(Error::unsupported(why));
        if !steps.iter().all(|step| step.can_be_recorded()) {
            return refuse("a kernel does more than launch");
        }
        let (mut on_host, mut outputs) = (vec![], vec![]);
        for &(slot, _) in &span.outputs {
            let tensor = run.output(&Source::Slot(slot))?;
            on_host.push(tensor.is_on_host().then(|| tensor.clone()));
            outputs.extend((!tensor.is_on_host()).then_some((tensor, Delivery::ToDevice)));
        }
        let fed = feeds
            .iter()
            .filter_map(|it| if let Feed::FromDevice(it) = it { Some(*it) } else { None });
        let copied = fed.chain(outputs.iter().map(|(tensor, _)| tensor));
        let cost = copied.map(|it| 1 + it.len() * it.dtype().size() / BYTES_PER_LAUNCH);
        if tape.launches() <= 1 + cost.sum::<usize>() {
            return refuse("copying its inputs and outputs would cost more than its launches");
        }
        for &at in &span.downloads {
            outputs.push((run.output(&self.plan.steps[at].inputs[0])?, Delivery::ToHost));
        }
        let constants = steps.iter().flat_map(|step| &step.inputs);
        Ok(Replay {
            recording: tape.record(&outputs)?,
            on_host,
            _kernels: steps.iter().filter_map(|step| step.kernel().cloned()).collect(),
            _constants: constants.filter(|it| matches!(it, Source::Constant(_))).cloned().collect(),
        })
    }

    fn peek(&self, slot: ValueId) -> Option<Tensor> {
        self.slots[slot].lock().tensor.clone()
    }

    fn skip_reads(&self, slot: ValueId, reads: u32) {
        let mut slot = self.slots[slot].lock();
        slot.reads_left = slot.reads_left.saturating_sub(reads);
        let spent = if slot.reads_left == 0 { slot.tensor.take() } else { None };
        drop((slot, spent));
    }
}

/// `None` if the inputs cannot be compared quickly.
fn signature(span: &Span, inputs: &[Tensor], fed: &[Tensor]) -> Option<Vec<u8>> {
    let mut signature: Vec<u8> = fed.iter().map(|tensor| tensor.is_on_host().into()).collect();
    for (input, tensor) in span.inputs.iter().zip(inputs) {
        signature.extend([tensor.dtype() as u8, tensor.shape().len() as u8]);
        signature.extend(tensor.shape().iter().flat_map(|size| size.to_ne_bytes()));
        if input.is_read_on_host {
            signature.extend(tensor.bytes().ok().filter(|bytes| bytes.len() <= MOST_COMPARED)?);
        }
    }
    inputs.iter().all(|tensor| !tensor.dtype().is_container()).then_some(signature)
}
