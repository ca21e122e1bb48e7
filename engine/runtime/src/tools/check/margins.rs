//! Memory that shows what a kernel wrote outside a block, and what it left unwritten inside.

use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::base::Result;
use crate::tensor::memory::Allocation;

/// What lies on either side of a block. Its length keeps the block aligned.
static MARGIN: [u8; 4096] = [0xC3; 4096];

/// Two fillings for new blocks. As floats they are far apart, and neither is lost in a sum.
pub(super) const FILLINGS: [u8; 2] = [0x4B, 0xCD];

#[derive(Default)]
pub(super) struct Margins {
    filling: AtomicU8,
    /// Each block since the last sweep, with its margins, and its size without them.
    blocks: Mutex<Vec<(Arc<Allocation>, usize)>>,
}

/// A write beside a block.
pub(super) struct Overrun {
    pub(super) block: *mut u8,
    pub(super) size: usize,
    pub(super) side: &'static str,
}

impl Margins {
    pub(super) fn fill_with(&self, filling: u8) {
        self.filling.store(filling, Relaxed);
    }

    pub(super) fn allocate(&self, size: usize) -> Result<Allocation> {
        let whole = Arc::new(Allocation::on_host(size.saturating_add(2 * MARGIN.len()))?);
        // SAFETY: new memory, with room for the block and two margins.
        let address = unsafe {
            let address = whole.address.add(MARGIN.len());
            whole.address.write_bytes(MARGIN[0], size + 2 * MARGIN.len());
            address.write_bytes(self.filling.load(Relaxed), size);
            address
        };
        self.blocks.lock().push((whole.clone(), size));
        Ok(Allocation::new(address, whole))
    }

    /// Finds a damaged margin among the blocks since the last sweep, once their calls have ended.
    pub(super) fn sweep(&self) -> Option<Overrun> {
        std::mem::take(&mut *self.blocks.lock()).into_iter().find_map(|(whole, size)| {
            let block = whole.address.as_ptr().wrapping_add(MARGIN.len());
            let sides = [("before the start", whole.address.as_ptr()), ("past the end", block.wrapping_add(size))];
            // SAFETY: `whole` keeps the margins alive, and no kernel is running.
            let is_damaged = |&(_, at): &(_, *mut u8)| unsafe { slice::from_raw_parts(at, MARGIN.len()) } != MARGIN;
            sides.into_iter().find(is_damaged).map(|(side, _)| Overrun { block, size, side })
        })
    }
}
