//! `MaxPool`, `AveragePool` and `LpPool`.

use opweave_plugin::{Attr, Call, DType, Dim, Kernel, Node, Operator, Port, Result};

use super::window::{self, Slide, Slides, Window};
use super::{cuda, pooling};
use crate::reduce::norm::Norm;
use crate::support::cpu::Cpu;
use crate::support::number::{FLOATS, Number};
use crate::support::shape::{self, Dims, Sizes};
use crate::support::wide::{self, with_float};
use crate::support::{gpu, onnx};

const CEIL_MODE_SINCE: i64 = 10;
const DILATED_NORM_SINCE: i64 = 18;
const DILATED_AVERAGE_SINCE: i64 = 19;

pub(super) fn operators() -> [Operator; 7] {
    let max = |has_dilations| {
        let doc = "Takes the greatest element of each window. NaN wins.";
        let indices = "The offset in `X` of each element of `Y`.";
        let order = "Whether `Indices` count the spatial axes in column-major order.";
        let types = [FLOATS, &[DType::I8, DType::U8]].concat();
        declare("MaxPool", doc, &types, has_dilations, Pool::max)
            .output(Port::new("Indices").doc(indices).types(&[DType::I64]).optional())
            .attr(Attr::new::<bool>("storage_order").doc(order).default(false))
    };
    let average = |has_dilations| {
        let counts = "Whether the padding counts as zeros.";
        declare("AveragePool", "Takes the mean of each window.", FLOATS, has_dilations, Pool::mean)
            .attr(Attr::new::<bool>("count_include_pad").doc(counts).default(false))
    };
    let norm = |is_new: bool| {
        let new = move |node: &Node<'_>| {
            let window = Window::of_pool(node, is_new, is_new && node.attr("ceil_mode")?)?;
            Ok(Pool { window, kind: Kind::Norm(Norm::new(node)?) })
        };
        (ports("LpPool", "Takes the p-norm of each window.", FLOATS, is_new).attr(Norm::attr()))
            .infer(move |node| new(node)?.infer(node))
            .cpu(new)
    };
    let ceil_mode = "Whether a last window that overhangs the padding counts.";
    let ceil_mode = Attr::new::<bool>("ceil_mode").doc(ceil_mode).default(false);
    [
        max(false).opsets(..CEIL_MODE_SINCE),
        max(true).opsets(CEIL_MODE_SINCE..).attr(ceil_mode.clone()),
        average(false).opsets(7..CEIL_MODE_SINCE),
        average(false).opsets(CEIL_MODE_SINCE..DILATED_AVERAGE_SINCE).attr(ceil_mode.clone()),
        average(true).opsets(DILATED_AVERAGE_SINCE..).attr(ceil_mode.clone()),
        norm(false).opsets(2..DILATED_NORM_SINCE),
        norm(true).opsets(DILATED_NORM_SINCE..).attr(ceil_mode),
    ]
}

fn declare(
    name: &str,
    doc: &str,
    types: &[DType],
    has_dilations: bool,
    kind: fn(&Node<'_>) -> Result<Kind>,
) -> Operator {
    let new = move |node: &Node<'_>| {
        let rounds_up = node.opset() >= CEIL_MODE_SINCE && node.attr("ceil_mode")?;
        let window = Window::of_pool(node, has_dilations, rounds_up)?;
        Ok(Pool { window, kind: kind(node)? })
    };
    ports(name, doc, types, has_dilations)
        .infer(move |node| new(node)?.infer(node))
        .cpu(new)
        .cuda(move |node| new(node)?.on_cuda(node))
}

fn ports(name: &str, doc: &str, types: &[DType], has_dilations: bool) -> Operator {
    window::declare(onnx(name, doc), has_dilations)
        .input(Port::new("X").doc("A batch, channels and spatial axes.").types(types))
        .output(Port::new("Y").doc("An element for each window of each channel.").types(types))
        .attr(Attr::new::<Vec<i64>>("kernel_shape").doc("The taps on each spatial axis."))
}

enum Kind {
    Max { is_column_major: bool },
    Mean { counts_padding: bool },
    Norm(Norm),
}

struct Pool {
    window: Window,
    kind: Kind,
}

impl Pool {
    fn max(node: &Node<'_>) -> Result<Kind> {
        Ok(Kind::Max { is_column_major: node.attr("storage_order")? })
    }

    fn mean(node: &Node<'_>) -> Result<Kind> {
        Ok(Kind::Mean { counts_padding: node.attr("count_include_pad")? })
    }

    fn kernel(&self) -> &[usize] {
        self.window.kernel.as_deref().unwrap_or_default()
    }

    fn shape(&self, x: &[Dim]) -> Result<Dims> {
        let channels = x.get(1).copied().unwrap_or(Dim::UNKNOWN);
        self.window.shape(x, channels, &shape::dims(self.kernel()))
    }

    fn infer(&self, node: &Node<'_>) -> Result<()> {
        let x = node.input(0)?;
        let shape = x.shape().map(|x| self.shape(x)).transpose()?;
        let mut dtypes = [x.dtype(), Some(DType::I64)].into_iter().zip(0..node.num_outputs());
        dtypes.try_for_each(|(dtype, index)| node.infer_output(index, dtype, shape.as_deref()))
    }

    /// The output's shape in a run, and how the window gets there.
    fn geometry(&self, call: &Call<'_>) -> Result<(Sizes, Slides)> {
        let x = call.shape(0)?;
        Ok((shape::sizes(&self.shape(&shape::dims(x))?)?, self.window.slides(x, self.kernel())?))
    }

    fn on_cuda(self, node: &Node<'_>) -> Result<impl Kernel + use<>> {
        cuda::require_pool(node, &self.window, self.kernel())?;
        let function = match self.kind {
            Kind::Max { .. } => ("MaxPool", false),
            Kind::Mean { counts_padding } => ("AveragePool", counts_padding),
            Kind::Norm(_) => return Err(gpu::takes_only("maxima and means")),
        };
        Ok(move |call: &Call<'_>| {
            let (shape, slides) = self.geometry(call)?;
            cuda::pool(call, function, &slides, &shape)
        })
    }

    fn pool<T: Number>(&self, call: &Call<'_>) -> Result<()> {
        let (cpu, input) = (Cpu::of(call), wide::input::<T>(call, 0)?);
        let (shape, slides) = self.geometry(call)?;
        wide::output(call, &shape, |out| match self.kind {
            Kind::Max { .. } => pooling::max(cpu, &slides, input, out),
            Kind::Mean { counts_padding } => {
                pooling::mean(cpu, &slides, counts_padding, input, out)
            }
            Kind::Norm(norm) => pooling::norm(cpu, &slides, norm, input, out),
        })?;
        if let (Kind::Max { is_column_major }, 2) = (&self.kind, call.num_outputs()) {
            let indices = call.output(1, &shape)?;
            pooling::locate_max(cpu, &slides, input, indices)?;
            for index in indices.iter_mut().filter(|index| *is_column_major && **index >= 0) {
                *index = column_major(&slides, *index as usize) as i64;
            }
        }
        Ok(())
    }
}

impl Kernel for Pool {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        with_float!(call.dtype(0)?, T => self.pool::<T>(call))
    }
}

/// What an offset in the input would be if its spatial axes were reversed.
fn column_major(slides: &[Slide], offset: usize) -> usize {
    let (mut rest, mut within) = (offset, 0);
    for slide in slides.iter().rev() {
        (rest, within) = (rest / slide.input, within * slide.input + rest % slide.input);
    }
    rest * window::product(slides, |slide| slide.input) + within
}
