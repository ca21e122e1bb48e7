//! The caching pool of one kind of memory.

use std::process;
use std::sync::Arc;

use opweave_abi as abi;
use parking_lot::Mutex;

use super::{ALIGNMENT, Allocation, HOST, Limit, Reservation, Source, Storage};
use crate::base::{Reaper, Result, Shrink};

/// Sizes are rounded up to one of this many classes for each power of two.
const CLASSES_PER_DOUBLING: usize = 4;
/// The cache is emptied before it grows past this many times the most memory ever in use.
const MOST_CACHED: usize = 4;

/// From this size on, a tensor may get a block that is up to so many classes larger.
const SHARED_FROM: usize = 1 << 20;
const SHARED_CLASSES: usize = 2 * CLASSES_PER_DOUBLING;

/// A cache of this many bytes is worth shrinking once it is idle.
const WORTH_SHRINKING: usize = 16 << 20;

/// Memory that counts against the limit.
pub(crate) struct Block {
    pub(crate) allocation: Allocation,
    reservation: Reservation,
    /// In the cache: whether it was there at the last [`Shrink::shrink`] already.
    is_idle: bool,
    /// In use: whether it is much larger than was asked for.
    pub(super) is_oversized: bool,
}

impl Block {
    fn bytes(&self) -> usize {
        self.reservation.bytes
    }
}

type Allocate = Box<dyn Fn(usize) -> Result<Allocation> + Send + Sync>;

/// Recycles the memory of one device. The block freed last is reused first, while it is warm.
pub(crate) struct Pool {
    device: abi::Device,
    limit: Arc<Limit>,
    allocate: Allocate,
    recycles: bool,
    cache: Mutex<Cache>,
    /// Held while blocks are out of the cache and not yet freed, so that whoever finds the cache
    /// empty also finds the room.
    freeing: Mutex<()>,
    reaper: Reaper,
    process: u32,
}

struct Cache {
    free: Vec<Vec<Block>>,
    cached: usize,
    in_use: usize,
    peak: usize,
    is_watched: bool,
}

impl Cache {
    /// A GPU's blocks come back as soon as their work is enqueued, so those that are not free yet
    /// count as in use. Otherwise a queue of runs would empty the cache, which waits for the device.
    fn is_bloated(&mut self, is_free: impl Fn(&Allocation) -> bool) -> bool {
        if self.cached / MOST_CACHED > self.peak {
            let busy = self.free.iter().flatten().filter(|block| !is_free(&block.allocation));
            self.peak = self.peak.max(self.in_use + busy.map(Block::bytes).sum::<usize>());
        }
        self.cached / MOST_CACHED > self.peak
    }
}

impl Pool {
    #[cfg(any(test, feature = "cuda"))]
    pub(crate) fn new(device: abi::Device, limit: Arc<Limit>, allocate: Allocate) -> Arc<Self> {
        Self::register(device, limit, allocate, true, Reaper::default())
    }

    /// A pool in host memory whose cache shrinks when it is idle.
    pub(crate) fn on_host(limit: Arc<Limit>, reaper: Reaper) -> Arc<Self> {
        Self::register(HOST, limit, Box::new(Allocation::on_host), true, reaper)
    }

    /// A pool in host memory that asks `allocate` for each block, in its exact size.
    pub(crate) fn without_cache(limit: Arc<Limit>, allocate: Allocate) -> Arc<Self> {
        Self::register(HOST, limit, allocate, false, Reaper::default())
    }

    fn register(
        device: abi::Device,
        limit: Arc<Limit>,
        allocate: Allocate,
        recycles: bool,
        reaper: Reaper,
    ) -> Arc<Self> {
        let free = (0..=size_class(isize::MAX as usize).0).map(|_| Vec::new()).collect();
        let cache = Mutex::new(Cache { free, cached: 0, in_use: 0, peak: 0, is_watched: false });
        let freeing = Mutex::default();
        let process = process::id();
        let pool =
            Arc::new(Self { device, limit, allocate, recycles, cache, freeing, reaper, process });
        pool.limit.pools.lock().push(Arc::downgrade(&pool));
        pool
    }

    #[cfg(feature = "cuda")]
    pub(crate) fn device(&self) -> abi::Device {
        self.device
    }

    /// Whether any host memory would do for its blocks, which is not so under `check`.
    pub(crate) fn has_plain_memory(&self) -> bool {
        self.recycles
    }

    /// Storage with arbitrary content, for memory that no GPU uses.
    #[inline]
    pub(crate) fn storage(self: &Arc<Self>, bytes: usize) -> Result<Storage> {
        self.cached(bytes, |_| true).map_or_else(|| self.roomier(bytes), Ok)
    }

    /// The same, and never of a larger class.
    pub(crate) fn tight_storage(self: &Arc<Self>, bytes: usize) -> Result<Storage> {
        self.cached(bytes, |_| true).map_or_else(|| self.fresh(bytes, |_| true), Ok)
    }

    /// For a size that the cache lacks. Large blocks serve smaller tensors too and replace smaller
    /// blocks, so a model whose tensors grow from layer to layer keeps no set of each size.
    #[inline(never)]
    fn roomier(self: &Arc<Self>, bytes: usize) -> Result<Storage> {
        // Near the limit, the unused room could make a run fail.
        if bytes >= SHARED_FROM && self.recycles && self.limit.is_far() {
            let ((class, size), mut cache) = (size_class(bytes), self.cache.lock());
            let mut larger = cache.free.iter_mut().enumerate().skip(class).take(1 + SHARED_CLASSES);
            if let Some((class, block)) = larger.find_map(|(class, all)| Some((class, all.pop()?)))
            {
                cache.cached -= block.bytes();
                let is_oversized = block.bytes() > size + size / 2;
                return Ok(self.hand_out(&mut cache, class, Block { is_oversized, ..block }));
            }
            drop(cache);
            let smaller = SHARED_FROM.max(size >> (SHARED_CLASSES / CLASSES_PER_DOUBLING))..size;
            let mut is_first = true;
            self.free_cached(|block| {
                smaller.contains(&block.bytes()) && std::mem::take(&mut is_first)
            });
        }
        self.fresh(bytes, |_| true)
    }

    /// The last block in the cache that has the right size and is free for the caller.
    #[inline]
    pub(crate) fn cached(
        self: &Arc<Self>,
        bytes: usize,
        is_free: impl Fn(&Allocation) -> bool,
    ) -> Option<Storage> {
        let (class, size) = size_class(bytes);
        let mut cache = self.cache.lock();
        let at = cache.free[class].iter().rposition(|block| is_free(&block.allocation))?;
        let block = cache.free[class].swap_remove(at);
        cache.cached -= size;
        Some(self.hand_out(&mut cache, class, block))
    }

    /// New storage that will go to the cache.
    #[inline(never)]
    pub(crate) fn fresh(
        self: &Arc<Self>,
        bytes: usize,
        is_free: impl Fn(&Allocation) -> bool,
    ) -> Result<Storage> {
        if !self.recycles {
            return self.uncached(bytes);
        }
        if self.cache.lock().is_bloated(is_free) {
            self.empty_cache();
        }
        let (class, size) = size_class(bytes);
        let block = self.block(size)?;
        Ok(self.hand_out(&mut self.cache.lock(), class, block))
    }

    /// New storage of an exact size that will not.
    pub(crate) fn uncached(&self, bytes: usize) -> Result<Storage> {
        let (block, device) = (self.block(bytes)?, self.device);
        Ok(Storage { address: block.allocation.address, device, source: Source::Own(block) })
    }

    #[inline]
    fn hand_out(self: &Arc<Self>, cache: &mut Cache, class: usize, block: Block) -> Storage {
        cache.in_use += block.bytes();
        cache.peak = cache.peak.max(cache.in_use);
        let (address, device) = (block.allocation.address, self.device);
        Storage { address, device, source: Source::Pooled(self.clone(), class, Some(block)) }
    }

    #[inline]
    pub(super) fn take_back(self: &Arc<Self>, class: usize, block: Block) {
        // In a forked child, the lock's holder may be a thread that is not there.
        let wait = || (self.process == process::id()).then(|| self.cache.lock());
        let Some(mut cache) = self.cache.try_lock().or_else(wait) else {
            return std::mem::forget(block);
        };
        cache.in_use -= block.bytes();
        cache.cached += block.bytes();
        cache.free[class].push(Block { is_idle: false, is_oversized: false, ..block });
        if cache.cached >= WORTH_SHRINKING && !std::mem::replace(&mut cache.is_watched, true) {
            drop(cache);
            self.reaper.watch(Arc::downgrade(self) as _);
        }
    }

    /// Memory of an exact size that is not recycled.
    pub(crate) fn block(&self, bytes: usize) -> Result<Block> {
        self.block_from(bytes, &self.allocate)
    }

    /// The same from another source of this kind of memory.
    pub(crate) fn block_from(
        &self,
        bytes: usize,
        allocate: &dyn Fn(usize) -> Result<Allocation>,
    ) -> Result<Block> {
        let attempt = || {
            let reservation = self.limit.reserve(bytes)?;
            Ok(Block {
                allocation: allocate(bytes)?,
                reservation,
                is_idle: false,
                is_oversized: false,
            })
        };
        self.with_room(attempt)
    }

    /// Counts memory from elsewhere, such as a model's weights, against the limit.
    pub(crate) fn reserve(&self, bytes: usize) -> Result<Reservation> {
        self.with_room(|| self.limit.reserve(bytes))
    }

    pub(crate) fn empty_cache(&self) {
        self.free_cached(|_| true);
    }

    /// Frees the cached blocks that `picks` does.
    fn free_cached(&self, mut picks: impl FnMut(&mut Block) -> bool) {
        let (_freeing, mut cache, mut picked) = (self.freeing.lock(), self.cache.lock(), vec![]);
        cache.free.iter_mut().for_each(|blocks| picked.extend(blocks.extract_if(.., &mut picks)));
        cache.cached -= picked.iter().map(Block::bytes).sum::<usize>();
        drop(cache);
        drop(picked);
    }

    fn with_room<T>(&self, attempt: impl Fn() -> Result<T>) -> Result<T> {
        attempt().or_else(|_| {
            self.limit.make_room();
            attempt()
        })
    }
}

impl Shrink for Pool {
    fn shrink(&self) -> bool {
        self.free_cached(|block| std::mem::replace(&mut block.is_idle, true));
        let mut cache = self.cache.lock();
        cache.is_watched = cache.cached >= WORTH_SHRINKING;
        cache.is_watched
    }
}

/// The number and the size of the smallest class that holds `bytes`.
#[inline]
pub(crate) fn size_class(bytes: usize) -> (usize, usize) {
    let last = bytes.clamp(ALIGNMENT, isize::MAX as usize) - 1;
    let shift = (last.ilog2() - CLASSES_PER_DOUBLING.ilog2()) as usize;
    let steps = (last >> shift) + 1;
    (shift * CLASSES_PER_DOUBLING + steps, steps << shift)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ErrorKind;

    fn pool(limit: usize) -> Arc<Pool> {
        Pool::new(HOST, Limit::new(limit), Box::new(Allocation::on_host))
    }

    #[test]
    fn each_class_has_one_size_that_wastes_at_most_a_quarter() {
        let mut sizes = std::collections::HashMap::new();
        for bytes in 64..70_000 {
            let (class, size) = size_class(bytes);
            assert!(bytes <= size && size * 4 <= bytes * 5, "{bytes} got {size}");
            assert_eq!(*sizes.entry(class).or_insert(size), size);
        }
    }

    #[test]
    fn freed_storage_is_reused() {
        let pool = pool(1 << 20);
        let (first, other) = (pool.storage(1000).unwrap(), pool.storage(1000).unwrap());
        let address = first.address();
        assert_ne!(address, other.address());
        drop(first);
        assert_eq!(pool.storage(990).unwrap().address(), address);
        assert_eq!(address.addr() % ALIGNMENT, 0);
    }

    #[test]
    fn growing_tensors_end_up_sharing_the_largest_blocks() {
        let pool = pool(1 << 30);
        for _ in 0..2 {
            for size in [1, 2, 4] {
                drop([size * SHARED_FROM; 2].map(|bytes| pool.storage(bytes).unwrap()));
            }
            assert_eq!(pool.cache.lock().cached, 2 * 4 * SHARED_FROM);
        }
    }

    #[test]
    fn an_output_keeps_no_oversized_block_and_near_the_limit_nothing_does() {
        use crate::tensor::{DType, Tensor};
        for limit in [1 << 30, 6 * SHARED_FROM] {
            let pool = pool(limit);
            drop(pool.storage(4 * SHARED_FROM).unwrap());
            let tensor = Tensor::allocate(&pool, DType::U8, &[SHARED_FROM], 0).unwrap();
            assert_eq!(pool.cache.lock().in_use > SHARED_FROM, limit == 1 << 30);
            let _output = tensor.unlent(&pool).unwrap();
            assert_eq!(pool.cache.lock().in_use, SHARED_FROM);
        }
    }

    #[test]
    fn a_forked_child_drops_storage_without_waiting_for_the_parent_s_threads() {
        let inherited = Arc::new(Pool { process: 0, ..Arc::into_inner(pool(1 << 20)).unwrap() });
        let (storage, held) = (inherited.storage(1000).unwrap(), inherited.cache.lock());
        drop(storage);
        assert_eq!(held.cached, 0);
    }

    #[test]
    fn shrinking_frees_only_what_has_been_idle_for_a_whole_period() {
        let (pool, large) = (pool(1 << 30), WORTH_SHRINKING);
        let used = || pool.limit.used.load(std::sync::atomic::Ordering::Relaxed);
        drop([large, 2 * large].map(|bytes| pool.storage(bytes).unwrap()));
        assert_eq!((pool.shrink(), used()), (true, 3 * large));
        drop(pool.storage(large).unwrap());
        assert_eq!((pool.shrink(), used()), (true, large));
        assert_eq!((pool.shrink(), used()), (false, 0));
    }

    #[test]
    fn the_cache_gives_way_before_the_limit_refuses() {
        let pool = pool(5000);
        let other = Pool::new(HOST, pool.limit.clone(), Box::new(Allocation::on_host));
        drop((pool.storage(1024).unwrap(), other.storage(3072).unwrap()));
        let _held = pool.storage(2048).unwrap();
        for bytes in [4096, usize::MAX] {
            let error = pool.storage(bytes).err().unwrap();
            assert_eq!(error.kind(), ErrorKind::OutOfMemory);
            assert!(error.message().contains("OPWEAVE_MEMORY_LIMIT (5000)"), "{error}");
        }
    }
}
