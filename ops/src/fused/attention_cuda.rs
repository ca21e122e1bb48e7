//! The launch of attention on CUDA: the other half of `attention.cuh`.

use opweave_plugin::{Call, DType, Launch, Param, Result};

use super::attention::{Attention, CONDITION, Layout, MASK};
use crate::elementwise::cast::widened;
use crate::support::gpu::{self, Data, Device, Divisor, NULL};
use crate::support::shape;

static PLAIN: &str = include_str!("attention.ptx");
static ON_TENSOR_CORES: &str = include_str!("half_attention.ptx");
const BLOCK: u32 = 128;
/// The greatest depth or width that each pair of kernels for tensor cores takes.
const SIZES: [(usize, [&str; 2]); 3] = [
    (32, ["F16Attention32", "BF16Attention32"]),
    (64, ["F16Attention64", "BF16Attention64"]),
    (128, ["F16Attention128", "BF16Attention128"]),
];

#[derive(Clone, Copy)]
#[repr(C)]
struct Heads {
    data: Data,
    steps: [u32; 4],
    is_aligned: u32,
}

impl Heads {
    fn new(data: Data, steps @ [batch, head, row, column]: [usize; 4], columns: usize) -> Self {
        let lanes = 16 / data.element_size();
        let is_aligned = column == 1 && data.takes(lanes, &[batch, head, row, columns]);
        Self { data, steps: steps.map(|step| step as u32), is_aligned: is_aligned.into() }
    }
}

#[repr(C)]
struct Job {
    /// Q, K with a row for each key, and V.
    operands: [Heads; 3],
    /// The mask, the condition and the output.
    others: [Heads; 3],
    heads: [Divisor; 2],
    /// The queries, the keys, the depth and the width.
    sizes: [u32; 4],
    scale: f32,
    replacement: f32,
    when: u32,
    clears_nan: u32,
}

impl Param for Job {}

pub(super) fn launch(
    call: &Call<'_>,
    device: Device,
    attention: &Attention,
    layout: &Layout,
) -> Result<()> {
    let (out, 1..) = gpu::output(call, &layout.shape)? else { return Ok(()) };
    let &Layout { result: [batch, heads, queries, width], depth, keys, .. } = layout;
    let [q, k, v, mask] = layout.steps;
    let shapes = [(q, depth), ([k[0], k[1], k[3], k[2]], depth), (v, width)];
    let describe =
        |all: [Data; 3]| [0, 1, 2].map(|at| Heads::new(all[at], shapes[at].0, shapes[at].1));
    let mut operands = [gpu::input(call, 0)?, gpu::input(call, 1)?, gpu::input(call, 2)?];

    let suits = |it: &Heads| it.is_aligned != 0 && it.data.dtype() == out.dtype();
    let uses_cores = device.has_tensor_cores && out.is_half() && keys > 0;
    let uses_cores = uses_cores && describe(operands).iter().all(suits);
    let launch = match SIZES.iter().find(|(size, _)| uses_cores && depth.max(width) <= *size) {
        Some((size, entries)) => {
            let entry = entries[usize::from(call.dtype(0)? == DType::BF16)];
            let tiles = batch * heads * queries.div_ceil(64);
            // The queries, and two tiles each of keys and values.
            Launch::new(ON_TENSOR_CORES, entry, [tiles as u32, 1, 1], [BLOCK, 1, 1])
                .shared_bytes(5 * 64 * (size + 8) * 2)
        }
        None => {
            for (index, data) in operands.iter_mut().enumerate() {
                *data = widened(call, *data, call.input(index)?.len())?;
            }
            let (entry, columns) =
                if width <= 32 { ("Attention32", 32) } else { ("Attention64", 64) };
            let tiles = batch * heads * queries.div_ceil(32) * width.div_ceil(columns);
            Launch::new(PLAIN, entry, [tiles as u32, 1, 1], [BLOCK, 1, 1])
        }
    };
    let (condition, steps) = match call.has_input(CONDITION) {
        true => (gpu::any_input(call, CONDITION)?, shape::broadcast_steps(call.shape(CONDITION)?)),
        false => (NULL, [0; 4]),
    };
    let &Attention { scale, members, replacement: (when, replacement), clears_nan, .. } = attention;
    let job = Job {
        operands: describe(operands),
        others: [
            Heads::new(gpu::optional(call, MASK)?, mask, keys),
            Heads::new(condition, steps, keys),
            Heads::new(out, layout.out_steps, width),
        ],
        heads: [heads, members].map(gpu::divisor),
        sizes: [queries as u32, gpu::count(keys)?, depth as u32, width as u32],
        scale,
        replacement,
        when: when.into(),
        clears_nan: clears_nan.into(),
    };
    // SAFETY: the function's parameter, with the sizes and steps of these very tensors.
    unsafe { call.cuda()?.launch(launch, &[&job]) }
}
