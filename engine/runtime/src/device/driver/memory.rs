//! Device memory and pinned host memory, as the driver gives and takes them.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use super::api;
use super::streams::{Streams, Uses};
use crate::base::{Error, Result};
use crate::tensor::memory::{Allocation, out_of_memory};

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Device,
    /// Device memory whose uses the engine does not see, such as a plugin's packed weights.
    Unseen,
    Pinned,
}

/// cust's buffers would be freed with no context current, and under work that uses them.
struct Memory {
    address: usize,
    kind: Kind,
    uses: Arc<Uses>,
}

pub(super) fn allocate(streams: &Arc<Streams>, kind: Kind, bytes: usize) -> Result<Allocation> {
    let (context, bytes) = (&streams.context, bytes.max(1));
    let _entered = context.enter()?;
    let (mut on_device, mut pinned) = (0, ptr::null_mut());
    let check = |result, memory| {
        let blame = |error: Error| {
            error.context(format_args!("allocating {bytes} bytes of {memory} memory"))
        };
        context.check(result).map_err(blame)
    };
    // SAFETY: valid places, and then as many bytes as were just allocated.
    let address = unsafe {
        match kind {
            Kind::Device | Kind::Unseen => {
                check(api::cuMemAlloc_v2(&mut on_device, bytes), "device")?;
                ptr::without_provenance_mut(on_device as usize)
            }
            Kind::Pinned => {
                check(api::cuMemAllocHost_v2(&mut pinned, bytes), "pinned")?;
                pinned.cast::<u8>().write_bytes(0, bytes); // host memory is always initialised
                pinned.cast::<u8>()
            }
        }
    };
    let uses = Arc::new(streams.new_uses());
    let memory = Memory { address: address.expose_provenance(), kind, uses: uses.clone() };
    let address = NonNull::new(address).ok_or_else(|| out_of_memory("the driver gave none"))?;
    Ok(Allocation { device_record: Some(uses), ..Allocation::new(address, memory) })
}

impl Drop for Memory {
    fn drop(&mut self) {
        let streams = &self.uses.streams;
        if streams.context.is_inherited() {
            return;
        }
        // If this fails, the device has, and runs nothing any more.
        _ = match self.kind {
            Kind::Unseen => streams.drain_all(),
            Kind::Device | Kind::Pinned => streams.wait_for(&self.uses),
        };
        let _entered = streams.context.enter_to_clean_up();
        // SAFETY: it came from the matching call, and no work is left that uses it.
        _ = unsafe {
            match self.kind {
                Kind::Device | Kind::Unseen => api::cuMemFree_v2(self.address as u64),
                Kind::Pinned => api::cuMemFreeHost(ptr::with_exposed_provenance_mut(self.address)),
            }
        };
    }
}
