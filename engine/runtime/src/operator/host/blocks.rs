//! Memory that outlives a call. A block's handle is an `Arc`, so that nodes can share packed weights.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::{Arc, Weak};

use opweave_abi as abi;

use super::node::Planning;
use super::serve;
use crate::base::Device;
use crate::tensor::memory::{Arena, Block};
use crate::tensor::{Identity, Tensor};

/// The blocks that the kernels of one plan have offered to each other, and where its blocks lie.
#[derive(Default)]
pub(crate) struct SharedBlocks {
    offered: RefCell<HashMap<Key, Weak<Block>>>,
    arena: RefCell<Arena>,
    /// Whether the arena has been asked since the last recycling.
    was_asked: Cell<bool>,
}

impl SharedBlocks {
    /// Drops the constants that a node was the last to use. Their memory may then serve for blocks,
    /// unless the node asked for none: kernels that pack into their own memory would never use it.
    pub(crate) fn recycle(&self, constants: impl Iterator<Item = Tensor>) {
        let (mut arena, is_wanted) = (self.arena.borrow_mut(), self.was_asked.take());
        for allocation in constants.filter_map(Tensor::into_allocation).filter(|_| is_wanted) {
            arena.recycle(allocation);
        }
    }
}

/// The plugin's address, the device, the constant, and the plugin's name for the layout.
type Key = (usize, Option<Device>, Identity, Vec<u8>);

impl Planning<'_> {
    fn key(&self, input: u64, layout: &[u8]) -> Option<Key> {
        let constant = self.inputs.get(input as usize)?.as_ref()?.constant.as_ref()?;
        let plugin = Arc::as_ptr(&self.spec.operator.plugin).addr();
        Some((plugin, self.gpu.map(|gpu| gpu.device()), constant.identity(), layout.into()))
    }
}

/// Hands a block over to a plugin.
///
/// # Safety
/// `handle` and `data` must be valid for writing.
pub(super) unsafe fn give(block: Arc<Block>, handle: *mut *mut abi::Block, data: *mut *mut c_void) {
    // SAFETY: the caller's promise.
    unsafe {
        data.write(block.allocation.address.as_ptr().cast());
        handle.write(Box::into_raw(Box::new(block)).cast());
    }
}

pub(super) unsafe extern "C" fn block_new(
    node: *mut abi::Node,
    bytes: u64,
    block: *mut *mut abi::Block,
    data: *mut *mut c_void,
) -> *mut abi::Status {
    // SAFETY: the ABI.
    serve(|| unsafe {
        let planning = &*node.cast::<Planning<'_>>();
        let (pool, bytes) = (&planning.resources.host, bytes as usize);
        let new = match planning.shared.filter(|_| pool.has_plain_memory()) {
            Some(shared) => {
                shared.was_asked.set(true);
                pool.block_from(bytes, &|bytes| shared.arena.borrow_mut().allocate(bytes))?
            }
            None => pool.block(bytes)?,
        };
        give(Arc::new(new), block, data);
        Ok(())
    })
}

pub(super) unsafe extern "C" fn block_free(block: *mut abi::Block) {
    if !block.is_null() {
        // SAFETY: the ABI; it is the box from `give`.
        drop(unsafe { Box::from_raw(block.cast::<Arc<Block>>()) });
    }
}

pub(super) unsafe extern "C" fn block_share(
    node: *mut abi::Node,
    input: u64,
    layout: abi::Str,
    block: *mut abi::Block,
) {
    // SAFETY: the ABI; the block is a box from `give`.
    let (planning, layout, block) = unsafe {
        (&*node.cast::<Planning<'_>>(), layout.as_bytes(), block.cast::<Arc<Block>>().as_ref())
    };
    if let Some(((shared, key), block)) =
        planning.shared.zip(planning.key(input, layout)).zip(block)
    {
        shared.offered.borrow_mut().insert(key, Arc::downgrade(block));
    }
}

pub(super) unsafe extern "C" fn block_find(
    node: *mut abi::Node,
    input: u64,
    layout: abi::Str,
    block: *mut *mut abi::Block,
    data: *mut *mut c_void,
) -> u32 {
    // SAFETY: the ABI.
    let (planning, layout) = unsafe { (&*node.cast::<Planning<'_>>(), layout.as_bytes()) };
    let find = || planning.shared?.offered.borrow().get(&planning.key(input, layout)?)?.upgrade();
    // SAFETY: the ABI.
    find().map(|found| unsafe { give(found, block, data) }).is_some().into()
}
