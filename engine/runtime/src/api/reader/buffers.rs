//! A prefetcher's caches of buffers, and its uploads to the engine's GPU.
//!
//! A buffer is lent to one tensor and its clones, and comes back when the last of them is dropped.
//! So none is ever written while anyone can read it. When none is there, a new one is made.
//!
//! A GPU's buffers come from its pools and go back there, since freeing one waits for the device.

use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::api::Engine;
use crate::base::Result;
use crate::device::Gpu;
use crate::tensor::memory::{Allocation, Pool, Storage, size_class};
use crate::tensor::{Tensor, Tensors};

pub(super) struct Buffers {
    pool: Arc<Pool>,
    /// Pinned if there is a GPU.
    host: Arc<Cache>,
    on_gpu: Option<(Arc<Gpu>, Arc<Cache>)>,
}

struct Buffer {
    storage: Storage,
    bytes: usize,
}

struct Cache {
    /// How many idle buffers a shelf keeps.
    most: usize,
    /// A shelf for each of a batch's tensors.
    shelves: Mutex<Vec<Vec<Buffer>>>,
}

/// Gives a buffer back, unless the cache is full or gone.
struct Loan {
    cache: Weak<Cache>,
    column: usize,
    buffer: Option<Buffer>,
    /// After a fork, locks may be held by threads that are not there.
    process: u32,
}

impl Buffers {
    pub(super) fn new(engine: &Engine, most: usize) -> Self {
        let (resources, cache) =
            (&engine.0.resources, || Arc::new(Cache { most, shelves: Mutex::default() }));
        // The engine opened its own device when it was made.
        let gpu = resources.gpus.get(engine.config().device).ok().flatten();
        Self { pool: resources.host.clone(), host: cache(), on_gpu: gpu.map(|gpu| (gpu, cache())) }
    }

    /// Host memory for one of a batch's tensors.
    pub(super) fn lend(&self, column: usize, bytes: usize) -> Result<Storage> {
        let Some((gpu, _)) = &self.on_gpu else {
            return self.host.lend(column, bytes, |_| true, |bytes| self.pool.uncached(bytes));
        };
        let storage = self.host.lend(column, bytes, |_| true, |bytes| gpu.pinned(bytes))?;
        // A batch can be dropped before its upload has ended.
        storage.uses().map_or(Ok(()), |uses| gpu.wait_for(uses)).map(|()| storage)
    }

    /// Starts to upload an item's tensors. They stay readable on the host, and carry their copies.
    pub(super) fn upload(&self, mut item: Tensors) -> Result<Tensors> {
        let Some((gpu, device)) = &self.on_gpu else { return Ok(item) };
        let is_wanted = |tensor: &Tensor| tensor.bytes().is_ok() && tensor.twin().is_none();
        // A buffer comes back when its last reader is enqueued. To wait for that would lose the overlap.
        let is_free =
            |storage: &Storage| storage.uses().is_some_and(|uses| gpu.is_free_ahead(uses));
        let tensors = item.entries.iter_mut().map(|(_, tensor)| tensor).enumerate();
        for (column, tensor) in tensors.filter(|(_, tensor)| is_wanted(tensor)) {
            let pinned = match gpu.owns(tensor) {
                true => tensor.clone(),
                false => tensor.copy_in(|bytes| self.lend(column, bytes))?,
            };
            let new = |bytes| gpu.storage_ahead(bytes);
            let twin = gpu
                .upload_ahead(&pinned, device.lend(column, pinned.bytes()?.len(), is_free, new)?)?;
            *tensor = pinned.with_twin(twin);
        }
        Ok(item)
    }
}

impl Cache {
    /// A buffer that is too small is replaced, so where sizes vary all grow to the largest.
    fn lend(
        self: &Arc<Self>,
        column: usize,
        bytes: usize,
        is_free: impl Fn(&Storage) -> bool,
        new: impl FnOnce(usize) -> Result<Storage>,
    ) -> Result<Storage> {
        let idle = self.shelves.lock().get_mut(column).and_then(|shelf| {
            shelf.iter().rposition(|buffer| is_free(&buffer.storage)).map(|at| shelf.remove(at))
        });
        let buffer = match idle.filter(|buffer| buffer.bytes >= bytes) {
            Some(buffer) => buffer,
            None => {
                let (_, bytes) = size_class(bytes);
                Buffer { storage: new(bytes)?, bytes }
            }
        };
        let device = buffer.storage.device;
        let device_record = buffer.storage.allocation().and_then(|it| it.device_record.clone());
        let address = NonNull::new(buffer.storage.address()).unwrap_or(NonNull::dangling());
        let (cache, process) = (Arc::downgrade(self), std::process::id());
        let loan = Loan { cache, column, buffer: Some(buffer), process };
        Ok(Storage::foreign_on(
            device,
            Allocation { device_record, ..Allocation::new(address, loan) },
        ))
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            return std::mem::forget(self.buffer.take());
        }
        let Some(cache) = self.cache.upgrade() else { return };
        let mut shelves = cache.shelves.lock();
        if shelves.len() <= self.column {
            shelves.resize_with(self.column + 1, Vec::new);
        }
        if shelves[self.column].len() < cache.most {
            shelves[self.column].extend(self.buffer.take());
        }
    }
}
