//! What a CUDA kernel's call adds to its frame: its place in the order of the GPU's streams.

use std::sync::atomic::Ordering::Relaxed;

use opweave_abi as abi;

use super::frame::Frame;
use crate::base::{Error, Result};
use crate::device::{Access, Gpu};
use crate::tensor::Tensor;
use crate::tensor::memory::Storage;

impl Frame<'_> {
    /// Makes the call's stream wait for its inputs and its state. It must hold that already, since
    /// only then has the state's last call been noted.
    #[inline(never)]
    pub(super) fn begin_on_gpu(&self) -> Result<()> {
        let Some((gpu, calls)) = &self.kernel.cuda else { return Ok(()) };
        if self.kernel.raw.state != abi::STATE_NONE {
            // The last call with the same state may have left work on another stream.
            gpu.follow(self.stream, calls, Access::Write)?;
        }
        self.device_inputs().try_for_each(|(input, access)| self.follow(input, access))
    }

    /// Makes the call's stream wait until it may read or write a tensor.
    #[inline]
    pub(super) fn follow(&self, tensor: &Tensor, access: Access) -> Result<()> {
        let gpu = self.kernel.gpu().filter(|gpu| gpu.owns(tensor) && self.tape.is_none());
        gpu.zip(tensor.uses()).map_or(Ok(()), |(gpu, uses)| gpu.follow(self.stream, uses, access))
    }

    /// Device memory that the call's work can write at once.
    pub(super) fn storage_on(&self, gpu: &Gpu, bytes: usize) -> Result<Storage> {
        self.tape.as_ref().map_or_else(|| gpu.storage(self.stream, bytes), |it| it.storage(bytes))
    }

    /// Notes that the kernel does more than launch the same work for the same shapes.
    #[inline]
    pub(super) fn forbid_recording(&self) {
        if !self.kernel.is_unrecordable.load(Relaxed) {
            self.kernel.is_unrecordable.store(true, Relaxed);
        }
    }

    /// The same before a service that needs the work so far to be really enqueued.
    pub(super) fn leave_recordings(&self) -> Result<()> {
        self.forbid_recording();
        match self.tape {
            Some(_) => Err(Error::unsupported("a call that is being recorded can only launch")),
            None => Ok(()),
        }
    }

    /// Notes that the call's work so far may read a tensor which the call is letting go of.
    pub(super) fn note_read(&self, tensor: &Tensor) {
        if let Some((gpu, uses)) = self
            .kernel
            .gpu()
            .filter(|gpu| gpu.owns(tensor) && self.tape.is_none())
            .zip(tensor.uses())
        {
            // A failure of the device lasts, so the end of the call reports it.
            _ = gpu.finish(self.stream, &mut [(uses, Access::Read)].into_iter());
        }
    }

    /// Notes all that the call's work may touch, also if the call has failed. It must have begun,
    /// or it would pass for the last writer of an input without following the real one.
    #[inline(never)]
    pub(super) fn finish_on_gpu(&self) -> Result<()> {
        let Some((gpu, calls)) = &self.kernel.cuda else { return Ok(()) };
        let state = self.state.lock();
        // The other outputs are views, or come from nested calls.
        let outputs = state.outputs.iter().flatten().map(|output| {
            let is_written = output.room.is_some() || state.reused != 0;
            (&output.tensor, if is_written { Access::Write } else { Access::Read })
        });
        let values = state.values.iter().flatten().map(|value| (&value.tensor, Access::Read));
        let tensors = self.device_inputs().chain(outputs).chain(values);
        let tensors = tensors.filter(|(tensor, _)| gpu.owns(tensor) && !tensor.is_on_host());
        let tensors = tensors.filter_map(|(tensor, access)| Some((tensor.uses()?, access)));
        let scratch = state.scratch.iter().filter_map(Storage::uses);
        if let Some(tape) = &self.tape {
            tape.finish(&mut tensors.chain(scratch.map(|uses| (uses, Access::Write))));
            return Ok(());
        }
        let own = scratch.chain([&**calls]).map(|uses| (uses, Access::Read));
        gpu.finish(self.stream, &mut tensors.chain(own))
    }

    fn device_inputs(&self) -> impl Iterator<Item = (&Tensor, Access)> {
        self.inputs.iter().enumerate().filter_map(|(position, input)| {
            let port = self.kernel.operator.input(position);
            let access = if port.has(abi::PORT_MUTATED) { Access::Write } else { Access::Read };
            let is_used = |input: &&Tensor| !input.is_on_host() && !port.has(abi::PORT_SHAPE_ONLY);
            Some((input.as_ref().filter(is_used)?, access))
        })
    }
}
