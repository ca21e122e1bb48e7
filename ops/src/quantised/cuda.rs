//! The launches of the operators on quantised tensors: the other half of `cuda.cu`.

use opweave_plugin::{Call, DType, DevicePtr, Launch, Node, Param, Result, ensure};

use super::blocks::Layout;
use super::groups::Grouping;
use crate::linalg::cuda::epilogue::Epilogue;
use crate::linalg::cuda::{self as linalg, Factor};
use crate::linalg::product::Product;
use crate::support::gpu::{self, Data, Device, Divisor, NULL, THREADS};
use crate::support::shape;
use crate::support::staged::SINGLES;

static PTX: &str = include_str!("cuda.ptx");
/// The side of a tile of `MultiplyIntegers`.
const SIDE: usize = 64;
/// With more rows, packed weights are worth unpacking for the tiled product.
const FEW_ROWS: usize = 8;

#[derive(Clone, Copy)]
#[repr(C)]
struct Codes {
    data: Data,
    bits: u32,
    is_signed: u32,
}

impl Param for Codes {}

/// The bits of a type of integers, and whether it is signed.
fn format(dtype: DType) -> Option<(u32, bool)> {
    use DType::*;
    let bits = match dtype {
        U2 | I2 => 2,
        U4 | I4 => 4,
        U8 | I8 | U16 | I16 | I32 => 8 * dtype.size() as u32,
        _ => return Option::None,
    };
    Some((bits, matches!(dtype, I2 | I4 | I8 | I16 | I32)))
}

impl Codes {
    fn new(data: Data, dtype: DType) -> Result<Self> {
        let (bits, is_signed) = format(dtype).ok_or_else(|| gpu::takes_only("integers"))?;
        Ok(Self { data, bits, is_signed: is_signed.into() })
    }

    fn input(call: &Call<'_>, index: usize) -> Result<Self> {
        match call.has_input(index) {
            true => Self::new(gpu::any_input(call, index)?, call.dtype(index)?),
            false => Self::new(NULL, DType::U8),
        }
    }
}

/// Leaves a node to the CPU if the GPU lacks `dp4a`, and so cannot load these kernels.
pub(super) fn require_device(node: &Node<'_>) -> Result<()> {
    gpu::require(node.compute_capability() >= 61, "GPUs of compute capability 6.1 or later")
}

/// Leaves a node to the CPU unless its inputs and its quantised type are plain floats and integers.
pub(super) fn require_linear(node: &Node<'_>, quantised: Option<DType>) -> Result<()> {
    gpu::require_types(node, 3, |dtype| SINGLES.contains(&dtype) || format(dtype).is_some())?;
    let scale = node.input(1)?.dtype();
    let is_plain =
        scale.is_some_and(|it| SINGLES.contains(&it)) && quantised.and_then(format).is_some();
    gpu::require(is_plain, "floats and their integers")
}

#[repr(C)]
struct Groups {
    /// Of what is inside the axis, of the axis, and of a block.
    sizes: [Divisor; 3],
    steps: [u32; 3],
}

impl Param for Groups {}

impl Groups {
    /// For the first two inputs, whose shapes have been checked.
    fn new(call: &Call<'_>, Grouping { axis, block }: Grouping) -> Result<Self> {
        let (x, scales) = (call.shape(0)?, call.shape(1)?);
        if scales.iter().all(|&size| size == 1) {
            return Ok(Self { sizes: [gpu::divisor(1); 3], steps: [0; 3] });
        }
        let axis = shape::axis(axis, x.len())?;
        let inner = x[axis + 1..].iter().product();
        let steps = if block == 0 { [0, 1, 0] } else { [scales[axis] * inner, inner, 1] };
        let sizes = [inner, x[axis], block.min(x[axis])].map(gpu::divisor);
        Ok(Self { sizes, steps: steps.map(|step| step as u32) })
    }
}

pub(super) fn quantise(call: &Call<'_>, grouping: Grouping, dtype: DType) -> Result<()> {
    let (x, scales, zeros) = (gpu::input(call, 0)?, gpu::input(call, 1)?, Codes::input(call, 2)?);
    let (out, len) = gpu::typed_output(call, 0, dtype, call.shape(0)?)?;
    let (out, groups) = (Codes::new(out, dtype)?, Groups::new(call, grouping)?);
    let launch = gpu::threads(PTX, "Quantise", len);
    // SAFETY: the function's parameters; the scales and zero points cover the groups.
    unsafe { call.cuda()?.launch(launch, &[&x, &scales, &zeros, &out, &len, &groups]) }
}

pub(super) fn dequantise(call: &Call<'_>, grouping: Grouping, dtype: DType) -> Result<()> {
    let (x, scales, zeros) = (Codes::input(call, 0)?, gpu::input(call, 1)?, Codes::input(call, 2)?);
    let (out, len) = gpu::typed_output(call, 0, dtype, call.shape(0)?)?;
    let (launch, groups) = (gpu::threads(PTX, "Dequantise", len), Groups::new(call, grouping)?);
    // SAFETY: the function's parameters; the scales and zero points cover the groups.
    unsafe { call.cuda()?.launch(launch, &[&x, &scales, &zeros, &out, &len, &groups]) }
}

pub(super) fn quantise_dynamically(call: &Call<'_>) -> Result<()> {
    let (x, cuda) = (gpu::input(call, 0)?.address, call.cuda()?);
    let (out, len) = gpu::typed_output(call, 0, DType::U8, call.shape(0)?)?;
    let (scale, zero) =
        (cuda.output(1, DType::F32, &[])?, gpu::typed_output(call, 2, DType::U8, &[])?.0);
    let (out, zero) = (Codes::new(out, DType::U8)?, Codes::new(zero, DType::U8)?);
    let blocks = len.div_ceil(4 * THREADS).clamp(1, THREADS);
    let ranges = gpu::scratch(call, DType::F32, 2 * blocks as usize)?.address;
    let launch = |entry| gpu::threads(PTX, entry, blocks * THREADS);
    // SAFETY: the functions' parameters, with a range for each block.
    unsafe {
        cuda.launch(launch("FindRanges"), &[&x, &len, &ranges])?;
        cuda.launch(launch("QuantiseToRange"), &[&x, &len, &ranges, &out, &scale, &zero])
    }
}

#[repr(C)]
struct Operand {
    bytes: DevicePtr,
    zeros: Codes,
    lines: u32,
    /// From line to line, and within one.
    steps: [u32; 2],
    is_signed: u32,
    /// They repeat over all lines of all matrices.
    zero_count: u32,
}

impl Param for Operand {}

impl Operand {
    /// An input of `MatMulInteger`, with its zero points.
    fn new(call: &Call<'_>, index: usize, lines: usize, steps: [usize; 2]) -> Result<Self> {
        let (bytes, zeros) = (Codes::input(call, index)?, Codes::input(call, index + 2)?);
        let count = call.input(index + 2).map_or(1, |zeros| zeros.len());
        Ok(Self {
            bytes: bytes.data.address,
            zeros,
            lines: lines as u32,
            steps: steps.map(|step| step as u32),
            is_signed: bytes.is_signed,
            zero_count: count.max(1) as u32,
        })
    }
}

pub(super) fn multiply_integers(call: &Call<'_>) -> Result<()> {
    let (Product { m, k, n, batch, .. }, shape) = Product::new(call.shape(0)?, call.shape(1)?)?;
    let (a, b) = (Operand::new(call, 0, m, [k, 1])?, Operand::new(call, 1, n, [1, n])?);
    let out = gpu::typed_output(call, 0, DType::I32, &shape)?.0.address;
    let tiles = batch.len() * m.div_ceil(SIDE) * n.div_ceil(SIDE);
    let launch = Launch::new(PTX, "MultiplyIntegers", [tiles as u32, 1, 1], [THREADS, 1, 1]);
    // SAFETY: the function's parameters, with the sizes of these very tensors.
    unsafe { call.cuda()?.launch(launch, &[&a, &b, &gpu::walk(&batch)?, &(k as u32), &out]) }
}

#[repr(C)]
struct Blocks {
    codes: DevicePtr,
    scales: Data,
    zeros: Data,
    /// K, N, the bits, the logarithm of a block's size, and a column's blocks and packed zero points.
    sizes: [u32; 6],
}

impl Param for Blocks {}

/// `MatMulNBits`, for inputs that have been checked, with weights and without `g_idx`.
pub(super) fn multiply_blocks(
    call: &Call<'_>,
    device: Device,
    (layout, zero_bytes): (Layout, usize),
    shape: &[usize],
) -> Result<()> {
    let Layout { k, n, bits, block } = layout;
    let (a, codes, bias) =
        (gpu::input(call, 0)?, gpu::any_input(call, 1)?, gpu::optional(call, 5)?);
    ensure!(codes.takes(8, &[]), "`B` is not aligned");
    let zeros = if call.has_input(3) { gpu::any_input(call, 3)? } else { NULL };
    let sizes =
        [k, n, bits, block.ilog2() as usize, layout.blocks(), zero_bytes].map(|it| it as u32);
    let blocks = Blocks { codes: codes.address, scales: gpu::input(call, 2)?, zeros, sizes };
    let (out, len) = gpu::output(call, shape)?;
    let rows = len as usize / n;
    if rows <= FEW_ROWS && a.takes(8, &[k]) {
        let grid = [gpu::count(32 * n)?.div_ceil(THREADS), rows as u32, 1];
        let launch = Launch::new(PTX, "MultiplyFewRows", grid, [THREADS, 1, 1]);
        // SAFETY: the function's parameters; the inputs have the sizes of the layout.
        return unsafe { call.cuda()?.launch(launch, &[&a, &blocks, &bias, &out]) };
    }
    let (stride, dtype) = (n.next_multiple_of(8), call.dtype(0)?);
    let data =
        gpu::scratch(call, if device.has_tensor_cores { dtype } else { DType::F32 }, k * stride)?;
    let launch = gpu::threads(PTX, "Unpack", (k.div_ceil(8) * stride) as u32);
    // SAFETY: the same, and the matrix has room for K rows.
    unsafe { call.cuda()?.launch(launch, &[&blocks, &data, &gpu::divisor(stride)])? };
    let (weights, epilogue) = (Factor { data, stride, len: k * stride }, Epilogue::new(out, n));
    linalg::multiply(
        call,
        device,
        &Product::single(rows, k, n),
        a,
        weights,
        &epilogue.bias(bias, [0, 1]),
    )
}
