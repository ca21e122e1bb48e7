//! Launching PTX on the host's stream, without linking CUDA.

use std::ffi::c_void;
use std::ptr;

use opweave_abi as abi;

use crate::boundary::{Host, text};
use crate::tensor::layout;
use crate::{Call, DType, Element, Error, Node, Result, older_host};

/// An address in the memory of a CUDA device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct DevicePtr(pub u64);

/// A parameter of a CUDA kernel, which gets a copy of its bytes: a number, an address, an array, or
/// a `#[repr(C)]` struct of those for which you implement this.
pub trait Param {}

impl<T: Element> Param for T {}
impl Param for DevicePtr {}
impl<T: Param, const N: usize> Param for [T; N] {}

/// Constant memory on a CUDA device, counted against the engine's limit.
pub struct DeviceBlock {
    pub(crate) host: Host,
    pub(crate) raw: *mut abi::Block,
    pub(crate) data: DevicePtr,
}

// SAFETY: the host never reads it, and it may be freed on any thread.
unsafe impl Send for DeviceBlock {}
// SAFETY: as above.
unsafe impl Sync for DeviceBlock {}

impl DeviceBlock {
    /// The address of the elements, which is aligned to 64 bytes.
    pub fn device_ptr(&self) -> DevicePtr {
        self.data
    }
}

impl Drop for DeviceBlock {
    fn drop(&mut self) {
        // SAFETY: the block is ours, and not used again.
        unsafe { (self.host.block_free)(self.raw) }
    }
}

impl Node<'_> {
    /// In a CUDA kernel's constructor: copies elements to the device, packed weights say.
    pub fn upload<T: Element>(&self, elements: &[T]) -> Result<DeviceBlock> {
        let (host, mut raw, mut data) = (self.host, ptr::null_mut(), ptr::null_mut());
        let upload = table(host)?.block_upload;
        // SAFETY: a live handle; then a new block, which `DeviceBlock` owns.
        unsafe { host.check(upload(self.raw, bytes(elements), &mut raw, &mut data))? };
        Ok(DeviceBlock { host, raw, data: DevicePtr(data as u64) })
    }

    /// In a CUDA kernel's constructor: that of the GPU, such as 90 for 9.0. It is 0 if the engine
    /// is too old to tell.
    pub fn compute_capability(&self) -> u32 {
        // SAFETY: a live handle.
        table(self.host).map_or(0, |table| unsafe { (table.compute_capability)(self.raw) })
    }

    /// Likewise, how many multiprocessors the GPU has.
    pub fn multiprocessors(&self) -> u32 {
        // SAFETY: a live handle.
        table(self.host).map_or(0, |table| unsafe { (table.multiprocessors)(self.raw) })
    }
}

fn table(host: Host) -> Result<abi::Cuda> {
    // SAFETY: the extension of this name is null or such a table, which is never freed.
    let table = unsafe {
        let table = (host.extension)(host.link, text(abi::CUDA_EXTENSION));
        (!table.is_null()).then(|| older_host::cuda(table.cast()))
    };
    table.ok_or_else(|| Error::unsupported("the engine was built without CUDA"))
}

/// Lends a value to the host, to be copied.
fn bytes<T: ?Sized>(value: &T) -> abi::Str {
    abi::Str { data: ptr::from_ref(value).cast(), len: size_of_val(value) as u64 }
}

/// A CUDA function and the size of its grid.
#[derive(Clone, Copy, Debug)]
pub struct Launch<'a> {
    ptx: &'static str,
    entry: &'a str,
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: usize,
}

impl<'a> Launch<'a> {
    /// The function `entry` of a PTX module, in `grid` blocks of `block` threads.
    /// An empty grid launches nothing.
    pub fn new(ptx: &'static str, entry: &'a str, grid: [u32; 3], block: [u32; 3]) -> Self {
        Self { ptx, entry, grid, block, shared_bytes: 0 }
    }

    /// Gives each block dynamic shared memory.
    pub fn shared_bytes(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }
    }
}

/// The services for a CUDA kernel. Returning from the kernel means that its work is enqueued.
pub struct Cuda<'c> {
    call: &'c Call<'c>,
    table: abi::Cuda,
}

impl Call<'_> {
    /// The services for a CUDA kernel.
    pub fn cuda(&self) -> Result<Cuda<'_>> {
        Ok(Cuda { call: self, table: table(self.host)? })
    }
}

impl Cuda<'_> {
    /// Allocates an output on the device, with arbitrary values.
    pub fn output(&self, index: usize, dtype: DType, shape: &[usize]) -> Result<DevicePtr> {
        Ok(DevicePtr(self.call.allocate(index, &layout(dtype, shape, 0), false)? as u64))
    }

    /// As [`Call::reuse`], for an input on the device. Returns its address if it is now the output.
    pub fn reuse(&self, output: usize, input: usize) -> Result<Option<DevicePtr>> {
        let (call, mut data) = (self.call, ptr::null_mut());
        if call.input(input)?.device_ptr().is_ok() {
            let reuse = call.host.output_reuse;
            // SAFETY: a live handle. Device memory is never lent as a slice.
            unsafe { call.host.check(reuse(call.raw, output as u64, input as u64, &mut data))? };
        }
        Ok((!data.is_null()).then_some(DevicePtr(data as u64)))
    }

    /// Allocates device memory that lives until the stream has passed this call's work.
    pub fn scratch(&self, bytes: usize) -> Result<DevicePtr> {
        // SAFETY: it launches nothing. It refuses a CPU kernel, whose scratch is host memory.
        unsafe { self.launch(Launch::new("", "", [0; 3], [0; 3]), &[])? };
        Ok(DevicePtr(self.call.raw_scratch(bytes)? as u64))
    }

    /// The `CUstream` on which the inputs are ready, for use with other CUDA libraries. A kernel
    /// that asks for it is not replayed.
    pub fn stream(&self) -> Result<*mut c_void> {
        let mut stream = ptr::null_mut();
        // SAFETY: a live handle.
        unsafe { self.call.host.check((self.table.stream)(self.call.raw, &mut stream))? };
        Ok(stream)
    }

    /// Enqueues a function on the stream.
    ///
    /// # Safety
    /// `params` must match the function's parameters. The function may read only this call's
    /// memory and the kernel's blocks, and write only its outputs and scratch; `bool` outputs get
    /// 0 or 1.
    pub unsafe fn launch(&self, launch: Launch<'_>, params: &[&dyn Param]) -> Result<()> {
        // The usual few parameters stay off the heap.
        let (lent, mut few) = (params.iter().map(|&param| bytes(param)), [text(""); 12]);
        let many: Vec<_>;
        let params = if let Some(few) = few.get_mut(..params.len()) {
            few.iter_mut().zip(lent).for_each(|(to, param)| *to = param);
            &*few
        } else {
            many = lent.collect();
            &many
        };
        let launch = abi::Launch {
            size: size_of::<abi::Launch>() as u64,
            ptx: text(launch.ptx),
            entry: text(launch.entry),
            grid: launch.grid,
            block: launch.block,
            shared_bytes: launch.shared_bytes as u64,
            params: params.as_ptr(),
            num_params: params.len() as u64,
        };
        // SAFETY: a live handle, static PTX, and the caller's promise.
        unsafe { self.call.host.check((self.table.launch)(self.call.raw, &launch)) }
    }

    /// Waits for the stream and copies device memory into `to`. This blocks.
    ///
    /// # Safety
    /// `from` must point at `to.len()` valid elements.
    pub unsafe fn read_back<T: Element>(&self, from: DevicePtr, to: &mut [T]) -> Result<()> {
        let (bytes, to) = (size_of_val(to) as u64, to.as_mut_ptr().cast());
        // SAFETY: a live handle, and the caller's promise.
        unsafe {
            let read = self.table.read_back;
            self.call.host.check(read(self.call.raw, to, from.0 as *const c_void, bytes))
        }
    }
}
