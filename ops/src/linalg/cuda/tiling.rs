//! Divides a product among blocks: the other half of `tiling.cuh` and `half_tiling.cuh`.
//!
//! Large tiles do the most for each load, but a small product has too few of them to fill the
//! device. Smaller tiles help, and so does giving each block only a share of the shared axis, at the
//! price of a second launch that adds the shares in order. The choice depends on nothing but the
//! operands, so a result is the same in every run.

use opweave_plugin::{Call, DType, DevicePtr, Launch, Param, Result};

use super::PTX;
use super::epilogue::Epilogue;
use crate::support::gpu::{self, Data, Device};

/// Times are estimates, in cycles of an H100. This one is for a block to start and to write its tile.
const BLOCK_TIME: usize = 1000;
const LAUNCH_TIME: usize = 6000;
/// How many elements of a share are written and read again in a cycle.
const SHARE_RATE: usize = 250;
/// The fewest slabs that are worth a share of their own.
const LEAST_SLABS: usize = 4;

/// Which kernels a product may use.
#[derive(Clone, Copy, PartialEq, Debug)]
pub(crate) enum Family {
    /// For `f32`.
    Aligned,
    Unaligned,
    /// For tensor cores.
    HalfProduct,
    HalfConvolution,
}

struct Tiling {
    entry: &'static str,
    rows: usize,
    columns: usize,
    slab: usize,
    threads: u32,
    /// On tensor cores, whose shared memory the launch must size.
    slices: usize,
    stages: usize,
    slab_time: usize,
}

const fn plain(entry: &'static str, sizes: [usize; 3], threads: u32, slab_time: usize) -> Tiling {
    half(entry, sizes, threads, [0, 0], slab_time)
}

const fn half(
    entry: &'static str,
    [rows, columns, slab]: [usize; 3],
    threads: u32,
    [slices, stages]: [usize; 2],
    slab_time: usize,
) -> Tiling {
    Tiling { entry, rows, columns, slab, threads, slices, stages, slab_time }
}

/// The first needs operands that are aligned.
static PLAIN: [Tiling; 3] = [
    plain("LargeTiles", [64, 128, 8], 128, 640),
    plain("MediumTiles", [32, 64, 32], 256, 850),
    plain("SmallTiles", [16, 32, 64], 256, 640),
];

static HALF: [Tiling; 4] = [
    half("LargeTiles", [128, 128, 32], 128, [1, 4], 879),
    half("MediumTiles", [64, 64, 64], 128, [1, 3], 616),
    half("SmallTiles", [32, 32, 128], 128, [4, 4], 485),
    half("ThinTiles", [16, 32, 128], 128, [4, 4], 369),
];

impl Tiling {
    /// The size of `Shared` in `half_tiling.cuh`.
    fn shared_bytes(&self, family: Family) -> usize {
        let &Self { rows, columns, slab, slices, stages, .. } = self;
        let right = match family {
            Family::HalfConvolution => columns * (slab + 8),
            _ => slab * (columns + 8),
        };
        (2 * stages * (rows * (slab + 8) + right)).max(4 * slices * rows * (columns + 8))
    }
}

/// The kernels' `Matrix`.
#[repr(C)]
pub(crate) struct Matrix {
    data: DevicePtr,
    stride: u32,
    is_aligned: u32,
}

impl Param for Matrix {}

impl Matrix {
    pub(super) fn new(data: Data, stride: usize) -> Self {
        let is_aligned = data.takes(16 / data.element_size(), &[stride]).into();
        Self { data: data.address, stride: stride as u32, is_aligned }
    }

    pub(super) fn is_aligned(&self) -> bool {
        self.is_aligned != 0
    }
}

/// How products are computed.
pub(crate) struct Plan {
    tiling: &'static Tiling,
    tiles: usize,
    shares: usize,
    /// Of each share.
    slabs: usize,
    sizes: [usize; 3],
    shared_bytes: usize,
    /// Of all results.
    len: usize,
}

impl Plan {
    /// The fastest way for products of `m` by `k` with `k` by `n`, whose results are not empty.
    pub(crate) fn new(device: Device, family: Family, matrices: usize, sizes: [usize; 3]) -> Self {
        let tilings = match family {
            Family::Aligned => &PLAIN[..],
            Family::Unaligned => &PLAIN[1..],
            Family::HalfProduct | Family::HalfConvolution => &HALF,
        };
        let ([m, k, n], multiprocessors) = (sizes, device.multiprocessors);
        let way = |tiling: &'static Tiling, shares: usize| {
            let tiles = matrices * m.div_ceil(tiling.rows) * n.div_ceil(tiling.columns);
            let (all, shared_bytes) = (k.div_ceil(tiling.slab).max(1), tiling.shared_bytes(family));
            let (slabs, len) = (all.div_ceil(shares), matrices * m * n);
            Self { tiling, tiles, shares: all.div_ceil(slabs), slabs, sizes, shared_bytes, len }
        };
        let ways = tilings.iter().flat_map(|tiling| {
            let whole = way(tiling, 1);
            let shares = (multiprocessors / whole.tiles).min(whole.slabs / LEAST_SLABS).max(1);
            [whole, way(tiling, shares)]
        });
        ways.min_by_key(|it| it.time(multiprocessors)).expect("there are tilings for any operands")
    }

    fn time(&self, multiprocessors: usize) -> usize {
        let rounds = (self.tiles * self.shares).div_ceil(multiprocessors);
        let adding = LAUNCH_TIME + self.shares * self.len / SHARE_RATE;
        rounds * (self.slabs * self.tiling.slab_time + BLOCK_TIME)
            + if self.shares > 1 { adding } else { 0 }
    }

    /// Has `multiply` enqueue the module's kernel for the tiling, with these `Sizes` and this
    /// epilogue, and then adds any shares.
    pub(crate) fn run(
        &self,
        call: &Call<'_>,
        ptx: &'static str,
        epilogue: &Epilogue,
        multiply: impl FnOnce(Launch<'_>, &[u32; 5], &Epilogue) -> Result<()>,
    ) -> Result<()> {
        let (Self { tiling, sizes: [m, k, n], .. }, len) = (self, self.len as u32);
        let sizes = [*m, *k, *n, self.slabs * tiling.slab, self.len].map(|size| size as u32);
        let (shares, block) = (self.shares as u32, [tiling.threads, 1, 1]);
        let launch = Launch::new(ptx, tiling.entry, [self.tiles as u32, shares, 1], block)
            .shared_bytes(self.shared_bytes);
        if shares == 1 {
            return multiply(launch, &sizes, epilogue);
        }
        let parts = gpu::scratch(call, DType::F32, self.shares * self.len)?;
        multiply(launch, &sizes, &epilogue.unfinished(parts))?;
        let (launch, quads) = gpu::elements(PTX, "AddShares", len, epilogue.lanes >= 4);
        let columns = gpu::divisor(*n);
        // SAFETY: the function's parameters; each share is laid out as the output is.
        unsafe {
            call.cuda()?
                .launch(launch, &[&parts.address, &shares, &len, &quads, &columns, epilogue])
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn way_in(family: Family, sizes: [usize; 3]) -> (&'static str, bool) {
        let plan =
            Plan::new(Device { has_tensor_cores: true, multiprocessors: 132 }, family, 1, sizes);
        (plan.tiling.entry, plan.shares > 1)
    }

    /// These are the sizes in `tilings.txt` and `tensor_cores.txt` of `tests/tests/ops`.
    #[test]
    fn the_cases_for_each_tiling_of_tensor_cores_get_it() {
        for (expected, product, convolution) in [
            (("LargeTiles", false), [130, 168, 5704], [125, 168, 8580]),
            (("MediumTiles", false), [61, 264, 4808], [61, 200, 4802]),
            (("SmallTiles", false), [67, 648, 1208], [61, 552, 1599]),
            (("ThinTiles", false), [17, 136, 40], [19, 1176, 15]),
            (("ThinTiles", true), [5, 4104, 8], [3, 4104, 4]),
        ] {
            assert_eq!(way_in(Family::HalfProduct, product), expected, "{product:?}");
            assert_eq!(way_in(Family::HalfConvolution, convolution), expected, "{convolution:?}");
        }
    }

    /// These are the sizes in `cuda.txt` and `tilings.txt` of `tests/tests/ops`.
    #[test]
    fn the_cases_for_each_tiling_get_it() {
        let way = |sizes| way_in(Family::Aligned, sizes);
        for sizes in [[130, 20, 5516], [67, 20, 8322], [126, 16, 8320], [125, 24, 8214]] {
            assert_eq!(way(sizes), ("LargeTiles", false), "{sizes:?}");
        }
        for sizes in [[161, 68, 708], [161, 67, 707], [61, 72, 2400], [61, 72, 2294]] {
            assert_eq!(way(sizes), ("MediumTiles", false), "{sizes:?}");
        }
        for sizes in [[17, 132, 36], [19, 131, 35], [19, 108, 72]] {
            assert_eq!(way(sizes), ("SmallTiles", false), "{sizes:?}");
        }
        for sizes in [[17, 1100, 36], [3, 1101, 35], [19, 1188, 98], [19, 1188, 72]] {
            assert_eq!(way(sizes), ("SmallTiles", true), "{sizes:?}");
        }
        assert_eq!(way([61, 3100, 188]), ("MediumTiles", true));
    }
}
