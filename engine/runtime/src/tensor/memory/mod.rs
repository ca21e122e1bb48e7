//! Tensor memory, and its limit for the whole engine.

mod arena;
mod pool;

use std::alloc::{self, Layout};
use std::any::Any;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use memmap2::{Advice, MmapMut};
use opweave_abi as abi;
use parking_lot::Mutex;

pub(crate) use self::arena::Arena;
pub(crate) use self::pool::{Block, Pool, size_class};
use crate::base::{Error, ErrorKind, Result};

const ALIGNMENT: usize = 64;
/// From this size on, a block has pages of its own.
pub(crate) const LARGE: usize = 128 << 10;
const HUGE_PAGE: usize = 2 << 20;

/// Where host memory is, for the ABI.
pub(crate) const HOST: abi::Device = abi::Device { kind: abi::DEVICE_CPU, index: 0 };

/// Counts an engine's tensor memory, on the host or on one GPU.
pub(crate) struct Limit {
    setting: &'static str,
    most: usize,
    used: AtomicUsize,
    /// The pools whose caches count against it.
    pools: Mutex<Vec<Weak<Pool>>>,
    hoards: Mutex<Vec<Weak<dyn Hoard>>>,
    /// Held while they give up their memory, so that whoever finds them empty also finds the room.
    giving_up: parking_lot::ReentrantMutex<()>,
}

/// What keeps some of a pool's memory only to be faster.
pub(crate) trait Hoard: Send + Sync {
    /// Called before an allocation is refused.
    fn give_up(&self);
}

/// Bytes that count against a limit until this is dropped.
pub(crate) struct Reservation {
    limit: Arc<Limit>,
    bytes: usize,
}

impl Limit {
    pub(crate) fn new(most: usize) -> Arc<Self> {
        Self::named("OPWEAVE_MEMORY_LIMIT", most)
    }

    pub(crate) fn named(setting: &'static str, most: usize) -> Arc<Self> {
        let (used, pools, hoards, giving_up) = Default::default();
        Arc::new(Self { setting, most, used, pools, hoards, giving_up })
    }

    #[cfg(feature = "cuda")]
    pub(crate) fn add_hoard(&self, hoard: Weak<dyn Hoard>) {
        let mut hoards = self.hoards.lock();
        hoards.retain(|it| it.strong_count() > 0);
        hoards.push(hoard);
    }

    /// Frees all memory that is kept only to be faster.
    pub(crate) fn make_room(&self) {
        let (giving_up, hoards) = (self.giving_up.lock(), self.hoards.lock().clone());
        hoards.iter().filter_map(Weak::upgrade).for_each(|hoard| hoard.give_up());
        drop(giving_up);
        let pools: Vec<_> = self.pools.lock().iter().filter_map(Weak::upgrade).collect();
        pools.iter().for_each(|pool| pool.empty_cache());
    }

    /// Whether most of it is unused.
    fn is_far(&self) -> bool {
        self.used.load(Relaxed) < self.most / 4
    }

    pub(crate) fn reserve(self: &Arc<Self>, bytes: usize) -> Result<Reservation> {
        let add = |used: usize| used.checked_add(bytes).filter(|&sum| sum <= self.most);
        match self.used.fetch_update(Relaxed, Relaxed, add) {
            Ok(_) => Ok(Reservation { limit: self.clone(), bytes }),
            Err(used) => Err(out_of_memory(format_args!(
                "{bytes} more bytes, with {used} in use, would pass {} ({})",
                self.setting, self.most
            ))),
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.limit.used.fetch_sub(self.bytes, Relaxed);
    }
}

pub(crate) fn out_of_memory(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::OutOfMemory, format_args!("out of memory: {why}"))
}

/// An address, and whatever frees the memory there when dropped.
pub(crate) struct Allocation {
    pub(crate) address: NonNull<u8>,
    /// For device memory and pinned memory: the `device` layer's record of the work on it.
    pub(crate) device_record: Option<Arc<dyn Any + Send + Sync>>,
    pub(crate) owner: Box<dyn Any + Send + Sync>,
    /// Whether it is another library's, which may change it once a run has ended.
    pub(crate) is_lent: bool,
}

// SAFETY: the address is plain data; whoever reads or writes there keeps the rules of `Storage`.
unsafe impl Send for Allocation {}
// SAFETY: as above.
unsafe impl Sync for Allocation {}

impl Allocation {
    pub(crate) fn new(address: NonNull<u8>, owner: impl Any + Send + Sync) -> Self {
        Self { address, device_record: None, owner: Box::new(owner), is_lent: false }
    }

    /// Zeroed host memory that will be kept for long, aligned to 64 bytes. A large block is fresh
    /// pages, which need no zeroing by hand and go back to the system when it is dropped.
    pub(crate) fn on_host(bytes: usize) -> Result<Self> {
        (bytes >= LARGE)
            .then(|| Self::mapped(bytes))
            .flatten()
            .map_or_else(|| Self::on_heap(bytes), Ok)
    }

    /// Huge pages as far as they are filled, since one fault fills each, and small ones for the rest.
    fn mapped(bytes: usize) -> Option<Self> {
        let in_huge_pages = bytes / HUGE_PAGE * HUGE_PAGE;
        let alignment = if in_huge_pages > 0 { HUGE_PAGE } else { 1 };
        let mut pages = MmapMut::map_anon(bytes.checked_add(alignment - 1)?).ok()?;
        let start = pages.as_ptr().align_offset(alignment);
        // The advice only saves faults, so a system that does not know it may refuse.
        _ = pages.advise_range(Advice::HugePage, start, in_huge_pages);
        _ = pages.advise_range(Advice::PopulateWrite, start + in_huge_pages, bytes - in_huge_pages);
        Some(Self::new(NonNull::new(pages[start..].as_mut_ptr())?, pages))
    }

    /// The same from the program's allocator, which is quicker to reuse what is soon dropped.
    pub(crate) fn on_heap(bytes: usize) -> Result<Self> {
        struct Owner(usize, Layout);

        impl Drop for Owner {
            fn drop(&mut self) {
                // SAFETY: the address and layout of the allocation below.
                unsafe { alloc::dealloc(std::ptr::with_exposed_provenance_mut(self.0), self.1) }
            }
        }

        let refused = || out_of_memory(format_args!("the system refused {bytes} bytes"));
        let layout = Layout::from_size_align(bytes.max(1), ALIGNMENT).map_err(|_| refused())?;
        // SAFETY: the size is not zero.
        let address = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).ok_or_else(refused)?;
        Ok(Self::new(address, Owner(address.as_ptr().expose_provenance(), layout)))
    }
}

/// The memory behind tensors. Host memory is always initialised. It is written only by the kernel
/// that allocated it, or in place by one that holds the only reference to pooled storage.
pub(crate) struct Storage {
    address: NonNull<u8>,
    pub(crate) device: abi::Device,
    source: Source,
}

enum Source {
    /// Goes back to the pool, in this size class, when dropped.
    Pooled(Arc<Pool>, usize, Option<Block>),
    /// From a pool, but not for its cache.
    Own(Block),
    Foreign(Allocation),
    /// The storage of a tensor of which only the type and shape are left.
    Released,
}

// SAFETY: as for `Allocation`.
unsafe impl Send for Storage {}
// SAFETY: as for `Allocation`.
unsafe impl Sync for Storage {}

impl Storage {
    /// Host memory that is not the engine's own, so that it is never changed.
    pub(crate) fn foreign(allocation: Allocation) -> Self {
        Self::foreign_on(HOST, allocation)
    }

    pub(crate) fn foreign_on(device: abi::Device, allocation: Allocation) -> Self {
        Self { address: allocation.address, device, source: Source::Foreign(allocation) }
    }

    pub(crate) fn released() -> Self {
        Self { address: NonNull::dangling(), device: HOST, source: Source::Released }
    }

    /// The first byte, or null if it was released.
    #[inline]
    pub(crate) fn address(&self) -> *mut u8 {
        match self.source {
            Source::Released => std::ptr::null_mut(),
            _ => self.address.as_ptr(),
        }
    }

    #[inline]
    pub(crate) fn allocation(&self) -> Option<&Allocation> {
        match &self.source {
            Source::Pooled(.., Some(block)) | Source::Own(block) => Some(&block.allocation),
            Source::Foreign(allocation) => Some(allocation),
            Source::Pooled(.., None) | Source::Released => None,
        }
    }

    #[inline]
    pub(crate) fn is_oversized(&self) -> bool {
        matches!(&self.source, Source::Pooled(.., Some(block)) if block.is_oversized)
    }

    pub(crate) fn into_foreign(mut self) -> Option<Allocation> {
        match &mut self.source {
            source @ Source::Foreign(_) => match std::mem::replace(source, Source::Released) {
                Source::Foreign(allocation) => Some(allocation),
                _ => None,
            },
            _ => None,
        }
    }

    /// Whether it is pooled host memory of at most a page.
    #[inline]
    pub(crate) fn is_small(&self) -> bool {
        self.device == HOST
            && matches!(self.source, Source::Pooled(_, class, _) if class <= size_class(4096).0)
    }

    /// Whether `pool` could have given it for this many bytes.
    #[inline]
    pub(crate) fn is_as_from(&self, pool: &Arc<Pool>, bytes: usize) -> bool {
        matches!(&self.source, Source::Pooled(own, class, _) if Arc::ptr_eq(own, pool) && *class == size_class(bytes).0)
    }

    #[inline]
    pub(crate) fn is_pooled(&self) -> bool {
        matches!(self.source, Source::Pooled(..) | Source::Own(_))
    }
}

impl Drop for Storage {
    #[inline]
    fn drop(&mut self) {
        if let Source::Pooled(pool, class, block) = &mut self.source
            && let Some(block) = block.take()
        {
            pool.take_back(*class, block);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn host_memory_of_any_size_is_zeroed_and_aligned() {
        for bytes in [0, 1, LARGE - 1, LARGE, LARGE + 1, 2 << 20, (5 << 20) + 3] {
            for _ in 0..2 {
                let allocation = Allocation::on_host(bytes).unwrap();
                let address = allocation.address.as_ptr();
                // SAFETY: the allocation has this many initialised bytes, and nothing else uses it.
                let content = unsafe { std::slice::from_raw_parts_mut(address, bytes) };
                assert!(address.addr().is_multiple_of(ALIGNMENT) && *content == vec![0; bytes]);
                content.fill(0xff);
            }
        }
        for bytes in [1 << 60, usize::MAX] {
            assert_eq!(Allocation::on_host(bytes).err().unwrap().kind(), ErrorKind::OutOfMemory);
        }
    }
}
