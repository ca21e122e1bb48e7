//! One run of a kernel: its inputs, its outputs and the host's services.

use std::cell::Cell;
use std::ffi::c_void;
use std::time::Duration;
use std::{fmt, ptr, slice};

use opweave_abi as abi;

use crate::boundary::{Host, text};
use crate::tensor::{fresh, layout, write_strings};
use crate::{DType, Element, Error, Result, TensorRef};

/// How much a log message matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(u32)]
pub enum Level {
    /// Something failed.
    Error = abi::LOG_ERROR,
    /// Something may be wrong.
    Warn = abi::LOG_WARN,
    /// Worth knowing.
    Info = abi::LOG_INFO,
    /// For debugging.
    Debug = abi::LOG_DEBUG,
}

/// What a kernel's declaration allows. Bit `i` stands for port `i`; see [`bit`].
#[derive(Clone, Copy)]
pub(crate) struct Rights {
    pub(crate) mutated_inputs: u64,
    pub(crate) host_outputs: u64,
    pub(crate) on_cpu: bool,
    /// Cleared when the call is deferred, since two threads can then see the inputs.
    pub(crate) may_write_inputs: bool,
}

/// The bit for a port. Ports from 63 on share one, which is never made writable.
#[inline]
pub(crate) fn bit(index: usize) -> u64 {
    1 << index.min(63)
}

/// One run of a kernel. Inputs and outputs are numbered in the order of their declaration, and
/// each output must be set exactly once.
pub struct Call<'a> {
    pub(crate) host: Host,
    pub(crate) raw: *mut abi::Call,
    pub(crate) args: &'a abi::RunArgs,
    pub(crate) rights: Cell<Rights>,
    /// Inputs whose data has been lent for reading; they cannot be lent for writing.
    read: Cell<u64>,
    /// Inputs whose data has been lent for writing; they cannot be lent again.
    pub(crate) written: Cell<u64>,
}

impl<'a> Call<'a> {
    /// # Safety
    /// `raw` and `args` belong together and live for `'a`, and the rights are the kernel's own.
    #[inline]
    pub(crate) unsafe fn new(
        host: Host,
        raw: *mut abi::Call,
        args: &'a abi::RunArgs,
        rights: Rights,
    ) -> Self {
        Self { host, raw, args, rights: rights.into(), read: 0.into(), written: 0.into() }
    }

    /// The number of inputs, counting omitted ones that come before the last.
    pub fn num_inputs(&self) -> usize {
        self.args.num_inputs as usize
    }

    /// The number of outputs to set.
    pub fn num_outputs(&self) -> usize {
        self.args.num_outputs as usize
    }

    /// Whether the node has this input.
    #[inline]
    pub fn has_input(&self, index: usize) -> bool {
        self.raw_input(index).is_some()
    }

    /// An input. Once it has been taken this way, [`reuse`](Self::reuse) leaves it alone.
    #[inline(always)]
    pub fn input(&self, index: usize) -> Result<TensorRef<'_>> {
        self.check_not_written(index)?;
        self.read.set(self.read.get() | bit(index));
        self.peek(index)
    }

    /// The shape of an input, without borrowing its data.
    #[inline(always)]
    pub fn shape(&self, input: usize) -> Result<&[usize]> {
        Ok(self.peek(input)?.shape())
    }

    /// The type of an input, without borrowing its data.
    #[inline(always)]
    pub fn dtype(&self, input: usize) -> Result<DType> {
        Ok(self.peek(input)?.dtype())
    }

    /// The elements of an input that is declared as [mutated](crate::Port::mutated), once.
    #[allow(clippy::mut_from_ref, reason = "each input is lent for writing at most once")]
    pub fn input_mut<T: Element>(&self, index: usize) -> Result<&mut [T]> {
        if self.rights.get().mutated_inputs & bit(index) == 0 || !self.is_unborrowed(index) {
            let why = "it must be declared as mutated, and not have been borrowed";
            return Err(Error::misuse(format_args!("cannot write to input {index}: {why}")));
        }
        let input = self.peek(index)?;
        let data = input.host_data(T::DTYPE)?;
        self.written.set(self.written.get() | bit(index));
        // SAFETY: the host gives a mutated input unshared storage, and this is its only borrow.
        Ok(unsafe { slice::from_raw_parts_mut(data.cast_mut().cast(), input.len()) })
    }

    /// Allocates an output in host memory. Its elements hold arbitrary values: write them all.
    #[inline(always)]
    #[allow(clippy::mut_from_ref, reason = "the host hands out each output once")]
    pub fn output<T: Element>(&self, index: usize, shape: &[usize]) -> Result<&mut [T]> {
        let data = self.allocate(index, &layout(T::DTYPE, shape, 0), true)?;
        // SAFETY: a new block of this size, which lives as long as the call.
        Ok(unsafe { fresh(data, shape.iter().product()) })
    }

    /// Like [`output`](Self::output), as bytes, for moving data of any type but strings.
    ///
    /// # Safety
    /// If the type is `bool`, every byte must be 0 or 1 when the call ends.
    #[allow(clippy::mut_from_ref, reason = "the host hands out each output once")]
    pub unsafe fn output_bytes(
        &self,
        index: usize,
        dtype: DType,
        shape: &[usize],
    ) -> Result<&mut [u8]> {
        if dtype == DType::String {
            return Err(Error::unsupported("a tensor of strings is not supported here"));
        }
        let data = self.allocate(index, &layout(dtype, shape, 0), true)?;
        // SAFETY: as in `output`.
        Ok(unsafe { fresh(data, shape.iter().product::<usize>() * dtype.size()) })
    }

    /// Sets an output to a tensor of strings.
    pub fn output_strings(
        &self,
        index: usize,
        shape: &[usize],
        strings: impl IntoIterator<Item: AsRef<[u8]>, IntoIter: Clone>,
    ) -> Result<()> {
        let allocate = |layout: &_| self.allocate(index, layout, true);
        // SAFETY: a new block for this layout, which lives as long as the call.
        unsafe { write_strings(shape, strings.into_iter(), allocate) }
    }

    /// Turns an input into an output to change in place, if the output is declared to
    /// [reuse an input](crate::Port::reuses_input) and nothing else uses the input's storage.
    /// Otherwise returns `None` and leaves the output unset. Call this before [`input`](Self::input).
    #[inline]
    #[allow(clippy::mut_from_ref, reason = "each input is lent for writing at most once")]
    pub fn reuse<T: Element>(&self, output: usize, input: usize) -> Result<Option<&mut [T]>> {
        let tensor = self.peek(input)?;
        if !self.is_unborrowed(input) || tensor.host_data(T::DTYPE).is_err() {
            return Ok(None);
        }
        let mut data = ptr::null_mut();
        // SAFETY: a live handle.
        unsafe {
            let reuse = self.host.output_reuse;
            self.host.check(reuse(self.raw, output as u64, input as u64, &mut data))?;
        }
        if data.is_null() {
            return Ok(None);
        }
        self.written.set(self.written.get() | bit(input));
        // SAFETY: the host found the storage unshared, and this is its only borrow.
        Ok(Some(unsafe { slice::from_raw_parts_mut(data.cast(), tensor.len()) }))
    }

    /// Sets an output to an input, on any device, without copying.
    pub fn forward(&self, output: usize, input: usize) -> Result<()> {
        self.set_output(output, &self.value(input)?)
    }

    /// Allocates working memory, with arbitrary values, that lives until the call ends.
    #[allow(clippy::mut_from_ref, reason = "each block is new")]
    pub fn scratch<T: Element>(&self, len: usize) -> Result<&mut [T]> {
        if !self.rights.get().on_cpu {
            return Err(Error::misuse("a CUDA kernel's scratch memory is on the device"));
        }
        let data = self.raw_scratch(len.saturating_mul(size_of::<T>()))?;
        // SAFETY: a new block of this size in host memory, which lives as long as the call.
        Ok(unsafe { fresh(data, len) })
    }

    /// Calls `chunk` with each index below `count`, on as many threads as the budget allows.
    /// A chunk must not block. After a failure, further indices are skipped.
    pub fn parallel_for<F>(&self, count: usize, chunk: F) -> Result<()>
    where
        F: Fn(usize) -> Result<()> + Sync,
    {
        unsafe extern "C" fn run<F: Fn(usize) -> Result<()>>(
            context: *mut c_void,
            index: u64,
        ) -> *mut abi::Status {
            // SAFETY: the pair below, which outlives the loop and is `Sync`.
            let (host, chunk) = unsafe { &*context.cast::<(Host, F)>() };
            host.guard(|| chunk(index as usize))
        }

        let context = (self.host, chunk);
        let context = ptr::from_ref(&context).cast_mut().cast();
        // SAFETY: a live handle, and the host returns only when every chunk has ended.
        unsafe {
            let each = self.host.parallel_for;
            self.host.check(each(self.raw, count as u64, Some(run::<F>), context))
        }
    }

    /// Like [`parallel_for`](Self::parallel_for), over the pieces of `data.chunks_mut(len)`.
    pub fn parallel_chunks<T: Send>(
        &self,
        data: &mut [T],
        len: usize,
        chunk: impl Fn(usize, &mut [T]) -> Result<()> + Sync,
    ) -> Result<()> {
        let (len, total) = (len.max(1), data.len());
        let base = data.as_mut_ptr().expose_provenance();
        self.parallel_for(total.div_ceil(len), |index| {
            let start = index * len;
            // SAFETY: each index comes once, so the pieces are disjoint parts of `data`.
            chunk(index, unsafe {
                let first = ptr::with_exposed_provenance_mut::<T>(base).add(start);
                slice::from_raw_parts_mut(first, len.min(total - start))
            })
        })
    }

    /// How many threads this call may keep busy.
    pub fn thread_budget(&self) -> usize {
        // SAFETY: a live handle.
        unsafe { (self.host.thread_budget)(self.raw) as usize }
    }

    /// A seed that differs between nodes and runs, and does not depend on scheduling.
    pub fn seed(&self) -> u64 {
        // SAFETY: a live handle.
        unsafe { (self.host.seed)(self.raw) }
    }

    /// A seed that all nodes of the run share, to mix with a seed that the operator has of its own.
    /// It is 0 in the first run of a predictor whose seed is 0.
    pub fn run_seed(&self) -> u64 {
        // SAFETY: a live handle.
        unsafe { (self.host.run_seed)(self.raw) }
    }

    /// The time until the run's deadline, if it has one.
    pub fn time_left(&self) -> Option<Duration> {
        // SAFETY: a live handle.
        let nanos = unsafe { (self.host.time_left)(self.raw) };
        (nanos != u64::MAX).then(|| Duration::from_nanos(nanos))
    }

    /// Whether the run has been cancelled.
    pub fn is_cancelled(&self) -> bool {
        // SAFETY: a live handle.
        unsafe { (self.host.is_cancelled)(self.raw) != 0 }
    }

    /// Calls `notify`, on any thread, if the run is cancelled before this call ends.
    pub fn on_cancel<F: FnOnce() + Send + 'static>(&self, notify: F) {
        unsafe extern "C" fn run<F: FnOnce()>(
            context: *mut c_void,
            cancelled: u32,
        ) -> *mut abi::Status {
            // SAFETY: the box below, which the host hands back exactly once.
            let (host, notify) = *unsafe { Box::from_raw(context.cast::<(Host, F)>()) };
            host.guard(move || {
                if cancelled != 0 {
                    notify();
                }
                Ok(())
            })
        }

        let context = Box::into_raw(Box::new((self.host, notify)));
        // SAFETY: a live handle; the closure is `Send + 'static`.
        unsafe { (self.host.on_cancel)(self.raw, Some(run::<F>), context.cast()) }
    }

    /// In a source, which has ordered state and no inputs: says that there is no more data.
    pub fn end_of_data(&self) {
        // SAFETY: a live handle.
        unsafe { (self.host.end_of_data)(self.raw) }
    }

    /// Writes to the embedder's log.
    pub fn log(&self, level: Level, message: impl fmt::Display) {
        // SAFETY: a live handle; the host copies the message.
        unsafe { (self.host.log)(self.host.link, level as u32, text(&message.to_string())) }
    }

    #[inline(always)]
    fn raw_input(&self, index: usize) -> Option<&'a abi::Tensor> {
        // SAFETY: the array lives as long as the arguments.
        let inputs = unsafe { abi::slice(self.args.inputs, self.args.num_inputs) };
        inputs.get(index).filter(|input| input.dtype.lanes != 0)
    }

    /// An input without noting a borrow. Its data must not escape.
    #[inline(always)]
    fn peek(&self, index: usize) -> Result<TensorRef<'a>> {
        let missing = || Error::invalid(format_args!("input {index} is missing"));
        // SAFETY: the host keeps the inputs alive for the call; callers check for writers.
        unsafe { TensorRef::from_abi(self.raw_input(index).ok_or_else(missing)?) }
    }

    #[inline]
    fn is_unborrowed(&self, input: usize) -> bool {
        let borrowed = self.read.get() | self.written.get() | bit(63);
        self.rights.get().may_write_inputs && borrowed & bit(input) == 0
    }

    #[inline(always)]
    fn check_not_written(&self, input: usize) -> Result<()> {
        if self.written.get() & bit(input) != 0 {
            return Err(Error::misuse(format_args!("input {input} is borrowed for writing")));
        }
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn allocate(
        &self,
        index: usize,
        layout: &abi::Layout,
        on_host: bool,
    ) -> Result<*mut c_void> {
        let rights = self.rights.get();
        if (rights.on_cpu || rights.host_outputs & bit(index) & !bit(63) != 0) != on_host {
            let place = if on_host { "on the device" } else { "in host memory" };
            return Err(Error::misuse(format_args!("output {index} is declared {place}")));
        }
        let mut data = ptr::null_mut();
        // SAFETY: a live handle.
        unsafe { self.host.check((self.host.output)(self.raw, index as u64, layout, &mut data))? };
        Ok(data)
    }

    pub(crate) fn raw_scratch(&self, bytes: usize) -> Result<*mut c_void> {
        let mut data = ptr::null_mut();
        // SAFETY: a live handle.
        unsafe { self.host.check((self.host.scratch)(self.raw, bytes as u64, &mut data))? };
        Ok(data)
    }
}
