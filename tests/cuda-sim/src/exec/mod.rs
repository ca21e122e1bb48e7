//! Runs a launch: block after block, and within a block each warp until it meets a barrier.

mod access;
mod collective;
mod matrix;
mod races;
mod warp;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::limits::{self, WARP};
use crate::memory::{Footprint, fill_with_garbage};
use crate::ptx::{Kernel, Op};
use crate::status::{Error, Result, Status};
use access::Storage;
use warp::Warp;

#[derive(Clone)]
pub(crate) struct Launch {
    pub(crate) kernel: Arc<Kernel>,
    pub(crate) grid: [u32; 3],
    pub(crate) block: [u32; 3],
    pub(crate) dynamic_shared: usize,
    /// The values of the kernel's parameters, back to back.
    pub(crate) arguments: Vec<u8>,
}

/// What went wrong in one thread of a block.
struct Fault {
    thread: usize,
    /// An index into the kernel's code.
    step: usize,
    error: Error,
}

fn volume(extent: [u32; 3]) -> u64 {
    extent.iter().fold(1, |product, &size| product.saturating_mul(size.into()))
}

/// The coordinates of the `index`th point of `extent`, where x varies fastest.
fn coordinates(index: u64, extent: [u32; 3]) -> [u64; 3] {
    let [x, y, _] = extent.map(u64::from);
    [index % x, index / x % y, index / x / y]
}

impl Launch {
    pub(crate) fn check_limits(&self) -> Result {
        let Launch { kernel, grid, block, .. } = self;
        let fits = |extent: &[u32; 3], limit: [u32; 3]| {
            extent.iter().zip(limit).all(|(size, limit)| (1..=limit).contains(size))
        };
        let threads = kernel.max_block.map_or(u64::MAX, volume).min(limits::BLOCK_THREADS.into());
        let shared = kernel.shared.size() + self.dynamic_shared;
        let asked = kernel.shared.size() + kernel.most_dynamic_shared.load(Relaxed);
        let most = asked.max(limits::SHARED_BYTES);
        let problem = if !fits(grid, limits::GRID) {
            format!("the grid {grid:?} is not between [1, 1, 1] and {:?}", limits::GRID)
        } else if !fits(block, limits::BLOCK) {
            format!("the block {block:?} is not between [1, 1, 1] and {:?}", limits::BLOCK)
        } else if volume(*block) > threads {
            format!("the block {block:?} has more than {threads} threads")
        } else if let Some(required) = kernel.required_block.filter(|required| required != block) {
            format!("the block is {block:?}, but must be {required:?}")
        } else if shared > most {
            format!("{shared} bytes of shared memory are more than {most}")
        } else {
            return Ok(());
        };
        Err(Status::InvalidValue.because(format!("kernel {}: {problem}", kernel.name)))
    }

    pub(crate) fn run(&self, memory: &mut Footprint<'_>) -> Result {
        let mut storage = Storage::new(self, memory);
        let threads = volume(self.block) as usize;
        let mut warps: Vec<_> =
            (0..threads).step_by(WARP).map(|first| Warp::new(self, first)).collect();
        for index in 0..volume(self.grid) {
            let block = coordinates(index, self.grid);
            fill_with_garbage(&mut storage.shared);
            fill_with_garbage(&mut storage.local);
            warps.iter_mut().for_each(|warp| warp.start(block));
            self.run_block(&mut warps, &mut storage).map_err(|fault| {
                let thread = coordinates(fault.thread as u64, self.block);
                let (name, line) = (&self.kernel.name, self.kernel.code[fault.step].line);
                let place = format!("kernel {name}, block {block:?}, thread {thread:?}");
                fault.error.at(format_args!("{place}, PTX line {line}"))
            })?;
        }
        Ok(())
    }

    fn run_block(
        &self,
        warps: &mut [Warp<'_>],
        storage: &mut Storage<'_, '_>,
    ) -> Result<(), Fault> {
        loop {
            storage.races.barrier();
            warps.iter_mut().try_for_each(|warp| warp.run(storage))?;
            // Every thread has now exited or stands at a barrier, which must be the same one.
            let mut waiting = warps.iter().flat_map(Warp::waiting);
            let Some((_, barrier)) = waiting.next() else { return Ok(()) };
            if let Some((thread, step)) = waiting.find(|&(_, step)| step != barrier) {
                let line = self.kernel.code[barrier].line;
                let detail = format!("other threads wait at the barrier on line {line} instead");
                return Err(Fault { thread, step, error: Status::LaunchFailed.because(detail) });
            }
            drop(waiting);
            if let Op::Barrier(Some(reduction)) = &self.kernel.code[barrier].op {
                collective::reduce_block(warps, reduction);
            }
            warps.iter_mut().for_each(Warp::pass_barrier);
        }
    }
}
