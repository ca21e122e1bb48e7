//! One GPU, as the rest of the runtime sees it.
//!
//! An operation ends, for the scheduler, when its work is enqueued. From there on [`streams`] keeps
//! the order, and only a download waits for the device.

mod api;
mod completion;
mod context;
mod copy;
mod event;
mod foreign;
mod launch;
mod memory;
mod modules;
mod recording;
mod streams;
mod tape;
mod timeline;

use std::sync::{Arc, Weak};

use opweave_abi as abi;

use self::completion::Completion;
use self::context::{Abilities, Context, Entered};
pub(super) use self::foreign::{copy_to_host, lend};
use self::memory::Kind;
use self::modules::Modules;
pub(crate) use self::recording::Recording;
pub(crate) use self::streams::Uses;
use self::streams::{StreamId, Streams};
pub(crate) use self::tape::Tape;
use self::timeline::Timeline;
use super::{Access, COMPUTE_STREAMS};
use crate::base::{Device, Result};
use crate::tensor::Tensor;
use crate::tensor::memory::{Allocation, HOST, Hoard, Limit, Pool, Storage};
use crate::trace::{GpuWork, Meter};

pub(crate) struct Gpu {
    pub(crate) abilities: Abilities,
    /// That of its own memory, and how many bytes that allows.
    limit: (Arc<Limit>, usize),
    completions: [Completion; COMPUTE_STREAMS],
    device_pool: Arc<Pool>,
    pinned_pool: Arc<Pool>,
    modules: Modules,
    timeline: Timeline,
    streams: Arc<Streams>,
    /// In naive mode all work is waited for, so that a fault surfaces where it happened.
    is_naive: bool,
}

impl Gpu {
    pub(crate) fn open(
        index: u16,
        &(ref host_limit, most): &(Arc<Limit>, usize),
        is_naive: bool,
        tracer: Option<&Arc<Meter>>,
    ) -> Result<Self> {
        let streams = Context::open(index).and_then(Streams::new).map(Arc::new);
        let streams =
            streams.map_err(|error| error.context(format_args!("cannot open cuda:{index}")))?;
        let (abilities, most) =
            (streams.context.abilities()?, if most > 0 { most } else { usize::MAX });
        let limit = Limit::named("OPWEAVE_GPU_MEMORY_LIMIT", most);
        limit.add_hoard(Arc::downgrade(&streams) as _);
        let pool = |device, kind, limit: &Arc<Limit>| {
            let streams = streams.clone();
            Pool::new(device, limit.clone(), Box::new(move |n| memory::allocate(&streams, kind, n)))
        };
        let device = abi::Device { kind: abi::DEVICE_CUDA, index: index.into() };
        let (device_pool, pinned_pool) =
            (pool(device, Kind::Device, &limit), pool(HOST, Kind::Pinned, host_limit));
        let ((completions, modules), timeline) =
            (Default::default(), Timeline::new(&streams, tracer)?);
        let limit = (limit, most.min(abilities.memory));
        Ok(Self {
            abilities,
            limit,
            completions,
            device_pool,
            pinned_pool,
            modules,
            timeline,
            streams,
            is_naive,
        })
    }

    pub(crate) fn device(&self) -> Device {
        self.context().device
    }

    /// The most device memory that the engine may use.
    pub(crate) fn capacity(&self) -> usize {
        self.limit.1
    }

    pub(crate) fn add_hoard(&self, hoard: Weak<dyn Hoard>) {
        self.limit.0.add_hoard(hoard);
    }

    /// Fails if the device has, also if no work has noticed that yet.
    pub(crate) fn check(&self) -> Result<()> {
        self.streams.poll()
    }

    /// Whether it came through a fork, after which it must not be used.
    pub(crate) fn is_inherited(&self) -> bool {
        self.context().is_inherited()
    }

    /// Makes the device current on this thread for a while, unless it has failed.
    pub(crate) fn enter(&self) -> Result<Entered> {
        self.context().enter()
    }

    /// Makes the device current for cleaning up after some work, once that has ended or failed.
    pub(crate) fn enter_when_idle(&self, uses: &Uses) -> Entered {
        _ = self.wait_for(uses);
        self.context().enter_to_clean_up()
    }

    /// For memory that the engine does not see, such as a kernel's own.
    pub(crate) fn new_uses(&self) -> Uses {
        self.streams.new_uses()
    }

    /// Whether a tensor is in its device memory or its pinned memory. Each engine has its own.
    pub(crate) fn owns(&self, tensor: &Tensor) -> bool {
        tensor.uses().is_some_and(|uses| self.streams.owns(uses))
    }

    /// Where its memory is, for the ABI.
    pub(crate) fn place(&self) -> abi::Device {
        self.device_pool.device()
    }

    /// Pinned memory that the host can write at once.
    pub(crate) fn pinned(&self, bytes: usize) -> Result<Storage> {
        self.take(&self.pinned_pool, None, bytes)
    }

    /// Device memory that a prefetcher's upload can write at once.
    pub(crate) fn storage_ahead(&self, bytes: usize) -> Result<Storage> {
        self.take(&self.device_pool, Some(StreamId::PREFETCH), bytes)
    }

    /// Whether such an upload can overwrite some memory with no wait.
    pub(crate) fn is_free_ahead(&self, uses: &Uses) -> bool {
        self.streams.is_free_for(Some(StreamId::PREFETCH), uses)
    }

    /// Device memory that a compute stream can write at once.
    pub(crate) fn storage(&self, stream: usize, bytes: usize) -> Result<Storage> {
        self.take(&self.device_pool, Some(StreamId::compute(stream)), bytes)
    }

    /// Orders a compute stream's next work after all that it could conflict with in some memory.
    pub(crate) fn follow(&self, stream: usize, uses: &Uses, access: Access) -> Result<()> {
        self.streams.follow(StreamId::compute(stream), uses, access)
    }

    /// Notes the memory that the work which was just enqueued on a compute stream touches.
    pub(crate) fn finish(
        &self,
        stream: usize,
        touched: &mut dyn Iterator<Item = (&Uses, Access)>,
    ) -> Result<()> {
        self.end(StreamId::compute(stream), touched)
    }

    /// Lets other streams wait for a compute stream's work so far, without what comes after it.
    pub(crate) fn signal(&self, stream: usize) -> Result<()> {
        self.streams.checkpoint(StreamId::compute(stream)).map(drop)
    }

    /// Times what `enqueue` puts on a compute stream.
    pub(crate) fn time(&self, stream: usize, work: GpuWork, enqueue: &dyn Fn()) {
        self.timeline.time(&self.streams, StreamId::compute(stream), work, enqueue);
    }

    /// Tells the meters of all timed work that has ended, without waiting for the rest.
    pub(crate) fn report_times(&self) {
        self.timeline.report(&self.streams);
    }

    /// Blocks until no work uses some memory any more.
    pub(crate) fn wait_for(&self, uses: &Uses) -> Result<()> {
        self.streams.wait_for(uses)
    }

    fn context(&self) -> &Context {
        &self.streams.context
    }

    fn end<'u>(
        &self,
        stream: StreamId,
        touched: impl Iterator<Item = (&'u Uses, Access)>,
    ) -> Result<()> {
        self.streams.note(stream, touched);
        if self.is_naive { self.streams.drain(stream) } else { Ok(()) }
    }

    /// Memory that a stream, or for `None` the host, can write with no wait. Waiting for a cached
    /// block would tie together runs that have nothing to do with each other.
    fn take(&self, pool: &Arc<Pool>, stream: Option<StreamId>, bytes: usize) -> Result<Storage> {
        let is_free = |block: &Allocation| {
            block.uses().is_some_and(|uses| self.streams.is_free_for(stream, uses))
        };
        if let Some(storage) = pool.cached(bytes, is_free) {
            return Ok(storage);
        }
        self.streams.poll()?;
        pool.cached(bytes, is_free).map_or_else(|| pool.fresh(bytes, is_free), Ok)
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        if self.is_inherited() {
            // A fork does not copy the threads.
            std::mem::forget(std::mem::take(&mut self.completions));
            return std::mem::forget(std::mem::take(&mut self.timeline));
        }
        _ = self.streams.drain_all();
        self.streams.returns.close();
        self.streams.give_up();
        self.report_times();
        let _entered = self.context().enter_to_clean_up();
        // SAFETY: the work has ended, or the device has failed and runs none.
        unsafe { self.modules.unload() };
    }
}
