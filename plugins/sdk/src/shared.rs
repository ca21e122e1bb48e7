//! Packing a constant once for all the nodes that use it.

use std::ffi::c_void;
use std::ops::Deref;
use std::ptr::{self, NonNull};

use opweave_abi as abi;

use crate::boundary::text;
use crate::{Block, DeviceBlock, DevicePtr, Element, Node, Result};

/// A block that other nodes may read too, and that is therefore never written again.
pub struct Shared<B>(B);

impl<B> Deref for Shared<B> {
    type Target = B;

    fn deref(&self) -> &B {
        &self.0
    }
}

impl Node<'_> {
    /// In a kernel's constructor: `len` elements that `fill` makes from a constant input, such as
    /// packed weights. The plugin's nodes that ask for the same constant and `layout` get one copy,
    /// so `layout` must name all else that the content depends on.
    pub fn shared_block<T: Element>(
        &self,
        input: usize,
        layout: &str,
        len: usize,
        fill: impl FnOnce(&mut [T]) -> Result<()>,
    ) -> Result<Shared<Block<T>>> {
        let layout = format!("{len} {} on the host: {layout}", T::DTYPE);
        if let Some((raw, data)) = self.find(input, &layout) {
            // The layout includes the type and the length, so the block has these elements.
            let data = NonNull::slice_from_raw_parts(data.cast(), len);
            return Ok(Shared(Block { host: self.host, raw, data }));
        }
        let mut block = self.block(len)?;
        fill(&mut block)?;
        self.share(input, &layout, block.raw);
        Ok(Shared(block))
    }

    /// Like [`shared_block`](Self::shared_block), for a block that `make` [uploads](Self::upload).
    pub fn shared_upload(
        &self,
        input: usize,
        layout: &str,
        make: impl FnOnce() -> Result<DeviceBlock>,
    ) -> Result<Shared<DeviceBlock>> {
        let layout = format!("on the device: {layout}");
        if let Some((raw, data)) = self.find(input, &layout) {
            let data = DevicePtr(data.as_ptr() as u64);
            return Ok(Shared(DeviceBlock { host: self.host, raw, data }));
        }
        let block = make()?;
        self.share(input, &layout, block.raw);
        Ok(Shared(block))
    }

    fn find(&self, input: usize, layout: &str) -> Option<(*mut abi::Block, NonNull<c_void>)> {
        let (mut raw, mut data) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: a live handle.
        let found = unsafe {
            (self.host.block_find)(self.raw, input as u64, text(layout), &mut raw, &mut data)
        };
        Some((raw, NonNull::new(data).filter(|_| found != 0)?))
    }

    fn share(&self, input: usize, layout: &str, block: *mut abi::Block) {
        // SAFETY: a live handle, and a block that `Shared` keeps from being written.
        unsafe { (self.host.block_share)(self.raw, input as u64, text(layout), block) }
    }
}
