//! The CUDA kernels of convolutions and pools, for one or two spatial axes.

use opweave_plugin::{Call, Kernel, Node, Param, Result, TensorRef};

use super::conv::{Filters, SCALE};
use super::window::{self, Slide, Window};
use crate::elementwise::cast::widened;
use crate::linalg::cuda::epilogue::{Activation, Epilogue};
use crate::linalg::cuda::tiling::{Family, Plan};
use crate::linalg::cuda::{Packed, factor_type};
use crate::support::gpu::{self, Data, Device, Divisor};
use crate::support::shared_type;

static CONV: &str = include_str!("conv.ptx");
static ON_TENSOR_CORES: &str = include_str!("half_conv.ptx");
static POOL: &str = include_str!("pool.ptx");

/// No attribute is larger, so that positions in the padding do not wrap into the input.
const LIMIT: usize = 1 << 15;
/// A thread goes through all taps of a pool's window, be they padding or not.
const MOST_POOLED: usize = 4096;
/// With fewer filters in a group, a tile would be nearly all waste.
const LEAST_FILTERS: usize = 3;

/// The kernels' `Slide`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Axis {
    output: Divisor,
    taps: Divisor,
    input: u32,
    stride: u32,
    dilation: u32,
    pads: [u32; 2],
}

impl Param for Axis {}

/// The kernels' `Plane`. A signal is an image of one row.
fn plane(slides: &[Slide]) -> [Axis; 2] {
    let row = Slide { input: 1, output: 1, taps: 1, stride: 1, dilation: 1, pads: [0; 2] };
    [if let [down, _] = *slides { down } else { row }, slides[slides.len() - 1]].map(|slide| Axis {
        output: gpu::divisor(slide.output),
        taps: gpu::divisor(slide.taps),
        input: slide.input as u32,
        stride: slide.stride as u32,
        dilation: slide.dilation as u32,
        pads: slide.pads.map(|pad| pad as u32),
    })
}

/// Leaves a node to the CPU unless a [`plane`] can describe its window.
fn require_plane(window: &Window, kernel: &[usize]) -> Result<()> {
    gpu::require(matches!(kernel.len(), 1 | 2), "one or two spatial axes")?;
    let is_modest = window.distances().chain(kernel).all(|&size| size <= LIMIT);
    gpu::require(is_modest, "windows, strides and padding of a usual size")
}

/// Leaves a pool to the CPU unless [`pool`] can do it.
pub(super) fn require_pool(node: &Node<'_>, window: &Window, kernel: &[usize]) -> Result<()> {
    gpu::require_floats(node, 1)?;
    require_plane(window, kernel)?;
    gpu::require(kernel.iter().product::<usize>() <= MOST_POOLED, "windows of a usual size")?;
    gpu::require(node.num_outputs() == 1, "pools without indices")
}

/// Sets the output with the function of `pool.cu` that has this name.
pub(super) fn pool(
    call: &Call<'_>,
    (entry, counts_padding): (&str, bool),
    slides: &[Slide],
    shape: &[usize],
) -> Result<()> {
    let (input, (out, len)) = (gpu::input(call, 0)?, gpu::output(call, shape)?);
    let (launch, counts) = (gpu::threads(POOL, entry, len), u32::from(counts_padding));
    // SAFETY: the function's parameters, with the sizes of these very tensors.
    unsafe { call.cuda()?.launch(launch, &[&input, &out, &len, &plane(slides), &counts]) }
}

#[repr(C)]
struct Images {
    data: Data,
    channels: u32,
    all_channels: u32,
    chunks: Divisor,
    plane: [Axis; 2],
}

impl Param for Images {}

pub(super) struct Conv {
    device: Device,
    filters: Filters,
    /// Constant weights, as the product takes them. Without them each output is a direct sum.
    packed: Option<Packed>,
    activation: Activation,
}

impl Conv {
    pub(super) fn new(node: &Node<'_>, activation: Activation) -> Result<Self> {
        gpu::require_floats(node, node.num_inputs())?;
        let (filters, w) = (Filters::new(node)?, node.input(1)?);
        let kernel = w.shape().and_then(|w| w.get(2..)?.iter().map(|dim| dim.size()).collect());
        let kernel: Option<Vec<_>> = kernel.or_else(|| filters.window.kernel.clone());
        require_plane(&filters.window, &kernel.unwrap_or_default())?;

        let groups = filters.groups;
        let packed = w.value().and_then(|w| match *w.shape() {
            [all, channels, _, ..] if all / groups >= LEAST_FILTERS && !w.is_empty() => {
                Some(pack(node, w, groups, [all / groups, channels]))
            }
            _ => None,
        });
        Ok(Self { device: Device::of(node), filters, packed: packed.transpose()?, activation })
    }
}

/// Orders each filter's weights as the rows of the kernels' `PatchReader`. For `f32` a filter is a
/// column of its group's matrix, and for tensor cores a row.
fn pack(
    node: &Node<'_>,
    w: TensorRef<'_>,
    groups: usize,
    [filters, channels]: [usize; 2],
) -> Result<Packed> {
    let (taps, lanes) = (w.len() / (groups * filters * channels), 16 / factor_type(node)?.size());
    let padded = channels.next_multiple_of(lanes);
    let depth = taps * padded;
    let source = |filter: usize, step: usize| {
        let (tap, channel) = (step / padded, step % padded);
        (channel < channels).then_some((filter * channels + channel) * taps + tap)
    };
    if lanes == 8 {
        return Packed::new(node, w, "filters", [groups * filters, depth], &|filter, next| {
            (0..depth).for_each(|step| next(source(filter, step)));
        });
    }
    Packed::new(node, w, "patches", [groups * depth, filters], &|row, next| {
        (0..filters).for_each(|own| next(source(row / depth * filters + own, row % depth)));
    })
}

impl Kernel for Conv {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let ((shape, conv), _) = (self.filters.convolution(call)?, shared_type(call)?);
        let ((out, len), pixels) = (gpu::output(call, &shape)?, shape[2..].iter().product());
        let epilogue = (Epilogue::new(out, pixels).in_images(shape[1]))
            .scale(gpu::optional(call, SCALE)?)
            .bias(gpu::optional(call, 2)?, [1, 0])
            .ending(call, &shape, self.activation)?;
        if len == 0 {
            return Ok(());
        }
        let (mut data, packed) = (gpu::input(call, 0)?, self.packed.as_ref().map(Packed::data));
        let (ptx, family, lanes) = match packed {
            Some(weights) if weights.is_half() => (ON_TENSOR_CORES, Family::HalfConvolution, 8),
            _ => (CONV, Family::Aligned, 4),
        };
        if packed.is_some_and(|weights| !weights.is_half()) {
            data = widened(call, data, call.input(0)?.len())?;
        }
        let chunks = conv.channels.div_ceil(lanes);
        let images = Images {
            data,
            channels: conv.channels as u32,
            all_channels: (conv.channels * conv.groups) as u32,
            chunks: gpu::divisor(chunks),
            plane: plane(&conv.slides),
        };
        let cuda = call.cuda()?;
        let Some(weights) = self.packed.as_ref().map(Packed::matrix) else {
            let (launch, w) = (gpu::threads(CONV, "Direct", len), gpu::input(call, 1)?);
            let [own, all] = [conv.filters, shape[1]].map(gpu::divisor);
            // SAFETY: the function's parameters, with the sizes of these very tensors.
            return unsafe { cuda.launch(launch, &[&images, &w, &own, &all, &len, &epilogue]) };
        };
        let depth = lanes * chunks * window::product(&conv.slides, |slide| slide.taps);
        let plan =
            Plan::new(self.device, family, conv.groups, [conv.filters, depth, shape[0] * pixels]);
        plan.run(call, ptx, &epilogue, |launch, sizes, epilogue| {
            // SAFETY: the parameters of `CONV`, likewise; `pack` has made `depth` steps for each filter.
            unsafe { cuda.launch(launch, &[&images, &weights, sizes, epilogue]) }
        })
    }
}
