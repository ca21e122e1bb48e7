//! The simulated devices: one with tensor cores for 16-bit floats and one without, under a CUDA 11.8 driver.

pub(crate) const DRIVER_VERSION: i32 = 11080;
pub(crate) const PTX_VERSION: (u32, u32) = (7, 8);
pub(crate) const DEVICES: usize = 2;
pub(crate) const COMPUTE_CAPABILITY: [u32; DEVICES] = [80, 75];
/// As many as an H100 has, so that kernels are chosen as they are there.
pub(crate) const MULTIPROCESSORS: u32 = 132;
/// The bytes on each device, unless `CUDA_SIM_MEMORY` says otherwise.
pub(crate) const MEMORY: usize = 4 << 30;
pub(crate) const WARP: usize = 32;
pub(crate) const BLOCK_THREADS: u32 = 1024;
pub(crate) const BLOCK: [u32; 3] = [1024, 1024, 64];
pub(crate) const GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
pub(crate) const SHARED_BYTES: usize = 48 << 10;
/// What a kernel may ask for: the least that a GPU with those tensor cores has.
pub(crate) const MOST_SHARED_BYTES: usize = 99 << 10;
pub(crate) const LOCAL_BYTES: usize = 512 << 10;
pub(crate) const PARAM_BYTES: usize = 4 << 10;
/// Stream priorities run from 0 down to this, which is the most urgent.
pub(crate) const GREATEST_PRIORITY: i32 = -5;
