//! Takes down launches in place of enqueueing them, to make a [`Recording`].
//!
//! The launches name memory by its address. So all that their calls allocate comes from a pool of the
//! tape's own, whose blocks the recording keeps.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use opweave_abi as abi;
use parking_lot::Mutex;

use super::Gpu;
use super::api;
use super::context::Handle;
use super::copy::{like, size};
use super::recording::{Graph, Input, Memory, Output, Recording};
use super::streams::Uses;
use crate::base::Result;
use crate::device::{Access, Delivery, Feed};
use crate::tensor::Tensor;
use crate::tensor::memory::{Allocation, Limit, Pool, Storage};

/// The alignment of each input from the host, in the block that they share.
const ALIGNMENT: usize = 256;

pub(crate) struct Tape {
    gpu: Arc<Gpu>,
    pool: Arc<Pool>,
    memory: Arc<Mutex<Memory>>,
    inputs: Vec<Input>,
    /// The address and the size of the block for the inputs from the host.
    staged: (u64, usize),
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    launches: Vec<Launch>,
    /// How many of them belong to calls that have ended.
    ordered: usize,
    /// For each block, by the address of its [`Uses`]: the last launch that wrote it, and the readers since.
    touched: HashMap<usize, (Option<usize>, Vec<usize>)>,
}

struct Launch {
    function: Handle<api::CUfunction>,
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    parameters: Vec<Vec<u8>>,
    /// The launches that must end first.
    after: Vec<usize>,
}

impl Tape {
    /// Also returns what stands for each of the inputs on the device, with arbitrary elements.
    pub(crate) fn new(gpu: &Arc<Gpu>, feeds: &[Feed<'_>]) -> Result<(Self, Vec<Tensor>)> {
        let memory = Arc::new(Mutex::new(Memory::default()));
        let (lender, kept) = (gpu.clone(), memory.clone());
        let allocate = move |bytes| {
            let block = lender.take(&lender.device_pool, None, bytes)?;
            let (part, mut kept) = (part_of(&block, 0), kept.lock());
            kept.bytes += bytes;
            kept.blocks.push(block);
            Ok(part)
        };
        let pool = Pool::new(gpu.place(), Limit::new(usize::MAX), Box::new(allocate));
        let (inputs, staged, state) = Default::default();
        let mut tape = Self { gpu: gpu.clone(), pool, memory, inputs, staged, state };

        let room = |tensor| size(tensor).map(|bytes| bytes.next_multiple_of(ALIGNMENT));
        let from_host = feeds.iter().map(|feed| match feed {
            Feed::FromHost(tensor) => room(tensor),
            Feed::FromDevice(_) => Ok(0),
        });
        let bytes = from_host.sum::<Result<_>>()?;
        let (block, mut offset, mut stand_ins) = (tape.pool.uncached(bytes)?, 0, vec![]);
        tape.staged = (block.address() as u64, bytes);
        for feed in feeds {
            let (input, stand_in) = match *feed {
                Feed::FromHost(tensor) => {
                    let start = offset;
                    offset += room(tensor)?;
                    let storage = Storage::foreign_on(gpu.place(), part_of(&block, start));
                    (Input::Staged(start), like(tensor, |_| Ok(storage))?)
                }
                Feed::FromDevice(tensor) => {
                    let stand_in = like(tensor, |bytes| tape.storage(bytes))?;
                    (Input::Copied(stand_in.address() as u64), stand_in)
                }
            };
            tape.inputs.push(input);
            stand_ins.push(stand_in);
        }
        Ok((tape, stand_ins))
    }

    pub(crate) fn storage(&self, bytes: usize) -> Result<Storage> {
        self.pool.cached(bytes, |_| true).map_or_else(|| self.pool.fresh(bytes, |_| true), Ok)
    }

    /// Uploads a tensor that is the same in every replay.
    pub(crate) fn upload(&self, tensor: &Tensor) -> Result<Tensor> {
        let (copy, bytes) = (self.gpu.upload(tensor)?, size(tensor)?);
        let mut memory = self.memory.lock();
        memory.bytes += bytes;
        memory.uploaded.push(copy.clone());
        Ok(copy)
    }

    /// # Safety
    /// `launch` must be as the ABI says, so that its parameters match the function.
    pub(crate) unsafe fn launch(&self, launch: &abi::Launch) -> Result<()> {
        if launch.grid.contains(&0) {
            return Ok(());
        }
        let _entered = self.gpu.enter()?;
        // SAFETY: the caller's promise.
        let ((function, shared_bytes), parameters) = unsafe {
            let parameters = abi::slice(launch.params, launch.num_params).iter();
            (self.gpu.function(launch)?, parameters.map(|it| it.as_bytes().to_vec()).collect())
        };
        let (function, &abi::Launch { grid, block, .. }) = (Handle(function), launch);
        let launch = Launch { function, grid, block, shared_bytes, parameters, after: vec![] };
        self.state.lock().launches.push(launch);
        Ok(())
    }

    /// Orders the launches of a call that has ended: among themselves, and after those that they
    /// could conflict with in the memory that the call has touched.
    pub(crate) fn finish(&self, touched: &mut dyn Iterator<Item = (&Uses, Access)>) {
        let state = &mut *self.state.lock();
        let own = state.ordered..state.launches.len();
        let Some(last) = own.clone().last() else { return };
        let mut after = vec![];
        for (uses, access) in touched {
            let (writer, readers) = state.touched.entry(ptr::from_ref(uses).addr()).or_default();
            after.extend(*writer);
            match access {
                Access::Read => readers.push(last),
                Access::Write => {
                    after.append(readers);
                    *writer = Some(last);
                }
            }
        }
        after.retain(|&other| other < own.start);
        after.sort_unstable();
        after.dedup();
        for at in own {
            state.launches[at].after = std::mem::replace(&mut after, vec![at]);
        }
        state.ordered = last + 1;
    }

    pub(crate) fn launches(&self) -> usize {
        self.state.lock().launches.len()
    }

    /// The recording, which gives these tensors as the launches leave them.
    pub(crate) fn record(&self, outputs: &[(Tensor, Delivery)]) -> Result<Recording> {
        let output = |(tensor, delivery): &(Tensor, Delivery)| Output {
            address: tensor.address() as u64,
            like: tensor.released(),
            delivery: *delivery,
        };
        Ok(Recording {
            graph: self.instantiate()?,
            inputs: self.inputs.clone(),
            staged: self.staged,
            outputs: outputs.iter().map(output).collect(),
            uses: Mutex::new(self.gpu.new_uses()),
            unawaited: Mutex::default(),
            memory: std::mem::take(&mut self.memory.lock()),
            gpu: self.gpu.clone(),
        })
    }

    fn instantiate(&self) -> Result<Graph> {
        let (_entered, context, state) = (self.gpu.enter()?, self.gpu.context(), self.state.lock());
        let (mut graph, mut ready, mut nodes) = (ptr::null_mut(), ptr::null_mut(), vec![]);
        // SAFETY: a valid place.
        context.check(unsafe { api::cuGraphCreate(&mut graph, 0) })?;
        let waits = direct_waits(state.launches.iter().map(|launch| &launch.after[..]));
        let added = state.launches.iter().zip(waits).try_for_each(|(launch, after)| {
            let after: Vec<api::CUgraphNode> = after.into_iter().map(|at| nodes[at]).collect();
            let mut parameters: Vec<*mut c_void> =
                launch.parameters.iter().map(|bytes| bytes.as_ptr().cast_mut().cast()).collect();
            let described = api::CUDA_KERNEL_NODE_PARAMS {
                func: launch.function.0,
                gridDimX: launch.grid[0],
                gridDimY: launch.grid[1],
                gridDimZ: launch.grid[2],
                blockDimX: launch.block[0],
                blockDimY: launch.block[1],
                blockDimZ: launch.block[2],
                sharedMemBytes: launch.shared_bytes,
                kernelParams: parameters.as_mut_ptr(),
                extra: ptr::null_mut(),
            };
            let mut node = ptr::null_mut();
            let first = if after.is_empty() { ptr::null() } else { after.as_ptr() };
            // SAFETY: nodes of this graph, and parameters as `launch` was promised, which it copies.
            let added = unsafe {
                api::cuGraphAddKernelNode(&mut node, graph, first, after.len(), &described)
            };
            context.check(added).map(|()| nodes.push(node))
        });
        // SAFETY: a live graph, which its instance does not need.
        unsafe {
            let made = added.and_then(|()| {
                context.check(api::cuGraphInstantiateWithFlags(&mut ready, graph, 0))
            });
            _ = api::cuGraphDestroy(graph);
            made.map(|()| Handle(ready))
        }
    }
}

/// The memory of a block from `offset` on, which does not keep the block alive.
fn part_of(block: &Storage, offset: usize) -> Allocation {
    let address = NonNull::new(block.address().wrapping_add(offset)).unwrap_or(NonNull::dangling());
    let device_record = block.allocation().and_then(|it| it.device_record.clone());
    Allocation { device_record, ..Allocation::new(address, ()) }
}

/// Leaves out each wait that another implies, since the device pays for every one. Each list is sorted.
fn direct_waits<'a>(all: impl Iterator<Item = &'a [usize]>) -> Vec<Vec<usize>> {
    /// How far back it looks. A wait that is left in is only slower.
    const NEAR: usize = u128::BITS as usize;
    // Bit `n` stands for the launch `n + 1` before.
    let mut ancestors = Vec::<u128>::new();
    let direct = |(at, after): (usize, &[usize])| {
        let (mut implied, mut direct) = (0_u128, vec![]);
        for &other in after.iter().rev() {
            let distance = at - other - 1;
            if distance >= NEAR {
                direct.push(other);
            } else if implied >> distance & 1 == 0 {
                implied |= (ancestors[other] << 1 | 1) << distance;
                direct.push(other);
            }
        }
        ancestors.push(implied);
        direct
    };
    all.enumerate().map(direct).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_that_another_implies_is_left_out() {
        let all: [&[usize]; 6] = [&[], &[0], &[0], &[0, 1, 2], &[1], &[0, 2, 3, 4]];
        let expected: [&[usize]; 6] = [&[], &[0], &[0], &[2, 1], &[1], &[4, 3]];
        assert_eq!(direct_waits(all.into_iter()), expected);
    }
}
