//! A CUDA graph with the memory that it works in, and replaying it on other inputs.
//!
//! A replay copies its inputs in, launches the graph and copies its outputs out, all on one stream. For
//! the order between replays, all of that memory counts as one block, which each of them writes.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Gpu;
use super::api;
use super::context::Handle;
use super::copy::{like, size};
use super::streams::{Checkpoint, StreamId, Uses};
use crate::base::Result;
use crate::device::{Access, Delivery, Done, Feed};
use crate::tensor::Tensor;
use crate::tensor::memory::{Pool, Storage};

/// How far the host may get ahead with replays that no run waits for. Each holds its staged inputs.
const MOST_AHEAD: usize = 8;

pub(super) type Graph = Handle<api::CUgraphExec>;

/// The kernels and the constants that its launches use must outlive it.
pub(crate) struct Recording {
    pub(super) graph: Graph,
    pub(super) inputs: Vec<Input>,
    /// The address and the size of the block for the inputs from the host.
    pub(super) staged: (u64, usize),
    pub(super) outputs: Vec<Output>,
    /// Locked while a replay is enqueued.
    pub(super) uses: Mutex<Uses>,
    /// The ends of the latest replays that no run waits for.
    pub(super) unawaited: Mutex<VecDeque<Arc<Checkpoint>>>,
    pub(super) memory: Memory,
    pub(super) gpu: Arc<Gpu>,
}

#[derive(Default)]
pub(super) struct Memory {
    pub(super) blocks: Vec<Storage>,
    /// What is the same in every replay.
    pub(super) uploaded: Vec<Tensor>,
    pub(super) bytes: usize,
}

#[derive(Clone, Copy)]
pub(super) enum Input {
    /// From the host, to this offset in the block for those.
    Staged(usize),
    /// From the device, to this address.
    Copied(u64),
}

pub(super) struct Output {
    pub(super) address: u64,
    pub(super) like: Tensor,
    pub(super) delivery: Delivery,
}

impl Recording {
    pub(crate) fn bytes(&self) -> usize {
        self.memory.bytes
    }

    /// Whether its replays are known to have ended.
    pub(crate) fn is_idle(&self) -> bool {
        self.uses.try_lock().is_some_and(|uses| self.gpu.streams.is_free_for(None, &uses))
    }

    /// Enqueues a replay on a compute stream, and gives its outputs on the device to `started`. If
    /// there are others, that returns what gets them, and whether this thread should wait for them.
    ///
    /// # Safety
    /// The feeds must have the types, shapes and places of those that it was recorded with.
    pub(crate) unsafe fn replay(
        &self,
        stream: usize,
        feeds: &[Feed<'_>],
        host: &Arc<Pool>,
        started: impl FnOnce(Vec<Tensor>) -> Option<(Done, bool)>,
    ) -> Result<()> {
        let (gpu, id) = (&*self.gpu, StreamId::compute(stream));
        let held = gpu.context().hold()?;
        let new = |output: &Output| match output.delivery {
            Delivery::ToHost => like(&output.like, |bytes| gpu.pinned(bytes)),
            Delivery::ToDevice => like(&output.like, |bytes| gpu.storage(stream, bytes)),
        };
        let outputs = self.outputs.iter().map(new).collect::<Result<Vec<_>>>()?;
        // SAFETY: the caller's promise.
        unsafe { self.enqueue(id, feeds, &outputs)? };
        let (pinned, on_device): (Vec<_>, _) = outputs.into_iter().partition(Tensor::is_on_host);
        let end = gpu.streams.checkpoint(id)?;
        if pinned.is_empty() && self.staged.1 > 0 {
            self.keep_pace(&end)?;
        }
        let arrival = gpu.arrival(end, pinned);
        match started(on_device) {
            Some((done, true)) => {
                let arrived = arrival.wait(host);
                drop(held);
                done(arrived);
            }
            Some((done, false)) => {
                drop(held);
                arrival.then(gpu, stream, host, done);
            }
            None => {}
        }
        Ok(())
    }

    fn keep_pace(&self, end: &Arc<Checkpoint>) -> Result<()> {
        let mut unawaited = self.unawaited.lock();
        unawaited.push_back(end.clone());
        let oldest = (unawaited.len() > MOST_AHEAD).then(|| unawaited.pop_front());
        drop(unawaited);
        oldest.flatten().map_or(Ok(()), |oldest| self.gpu.streams.wait(&oldest))
    }

    /// # Safety
    /// As for `replay`. The outputs are new memory of the recorded sizes.
    unsafe fn enqueue(&self, id: StreamId, feeds: &[Feed<'_>], outputs: &[Tensor]) -> Result<()> {
        let (gpu, (staged_at, staged_bytes)) = (&*self.gpu, self.staged);
        let (streams, raw) = (&gpu.streams, gpu.streams.raw(id));
        let staged = (staged_bytes > 0).then(|| gpu.pinned(staged_bytes)).transpose()?;
        let (mut touched, mut copied) = (vec![], vec![]);
        for (feed, &input) in feeds.iter().zip(&self.inputs) {
            match (feed, input, &staged) {
                (Feed::FromHost(tensor), Input::Staged(offset), Some(staged)) => {
                    let bytes = tensor.bytes()?;
                    // SAFETY: the block is idle, and has room there for a tensor like this.
                    unsafe { staged.address().add(offset).copy_from(bytes.as_ptr(), bytes.len()) };
                }
                (Feed::FromDevice(tensor), Input::Copied(to), _) => {
                    touched.push((gpu.uses(tensor)?, Access::Read));
                    copied.push((to, tensor.address() as u64, size(tensor)?));
                }
                _ => {}
            }
        }
        for tensor in &self.memory.uploaded {
            touched.push((gpu.uses(tensor)?, Access::Read));
        }
        for tensor in outputs {
            touched.push((gpu.uses(tensor)?, Access::Write));
        }
        touched.extend(staged.iter().filter_map(Storage::uses).map(|uses| (uses, Access::Read)));
        let own = self.uses.lock();
        touched.push((&own, Access::Write));
        touched.iter().try_for_each(|&(uses, access)| streams.follow(id, uses, access))?;

        let check = |code| gpu.context().check(code);
        // SAFETY: each range has the size that is copied, the stream follows its earlier uses, and
        // the uses that are noted below keep it from being reused.
        let enqueue = || unsafe {
            if let Some(staged) = &staged {
                let from = staged.address().cast();
                check(api::cuMemcpyHtoDAsync_v2(staged_at, from, staged_bytes, raw))?;
            }
            for &(to, from, bytes) in copied.iter().filter(|(.., bytes)| *bytes > 0) {
                check(api::cuMemcpyDtoDAsync_v2(to, from, bytes, raw))?;
            }
            check(api::cuGraphLaunch(self.graph.0, raw))?;
            for (output, tensor) in self.outputs.iter().zip(outputs).filter(|it| !it.1.is_empty()) {
                let (to, from, bytes) = (tensor.address(), output.address, size(tensor)?);
                check(match output.delivery {
                    Delivery::ToHost => api::cuMemcpyDtoHAsync_v2(to.cast(), from, bytes, raw),
                    Delivery::ToDevice => api::cuMemcpyDtoDAsync_v2(to as u64, from, bytes, raw),
                })?;
            }
            Ok(())
        };
        let enqueued = enqueue();
        streams.note(id, touched.into_iter());
        enqueued
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        if !self.gpu.is_inherited() {
            let _entered = self.gpu.enter_when_idle(self.uses.get_mut());
            // SAFETY: a live graph, whose launches have ended.
            _ = unsafe { api::cuGraphExecDestroy(self.graph.0) };
        }
    }
}
