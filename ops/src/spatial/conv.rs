//! `Conv`.

use opweave_plugin::{Attr, Call, DType, Dim, Kernel, Node, Operator, Port, Result, ensure};

use super::convolve::{Convolution, Epilogue};
use super::cuda;
use super::window::{self, Window};
use crate::fused;
use crate::fused::epilogue::{self, Activation, Ending};
use crate::linalg::cuda::epilogue::Activation as CudaActivation;
use crate::support::cpu::Cpu;
use crate::support::number::{FLOATS, Number};
use crate::support::shape::{self, Dims, Sizes};
use crate::support::staged::SINGLES;
use crate::support::{infer_shared_type, known_shape, onnx, run_dims, shared_type, wide};

pub(super) const WEIGHTS: &str =
    "The weights: filters, the channels of one group, and the kernel's axes.";
/// The position of the fused operator's factors among its inputs.
pub(super) const SCALE: usize = 4;

pub(super) fn operator() -> Operator {
    let doc = "Slides filters along any number of spatial axes, and sums products.";
    declare(onnx("Conv", doc), WEIGHTS, FLOATS)
        .uses_every_thread()
        .infer(infer)
        .cpu(|node| Conv::new(node, None))
        .cuda(|node| cuda::Conv::new(node, CudaActivation::default()))
}

/// The same with an epilogue.
pub(crate) fn fused() -> Operator {
    declare_fused(
        "Conv",
        "Convolves, scales, adds a bias and a residual, and activates.",
        WEIGHTS,
        SINGLES,
    )
    .infer(infer)
    .cpu(|node| Conv::new(node, epilogue::activation(node)?))
    .cuda(|node| cuda::Conv::new(node, CudaActivation::new(node)?))
}

/// Declares a private operator with an epilogue.
pub(super) fn declare_fused(name: &str, doc: &str, weights: &str, types: &[DType]) -> Operator {
    epilogue::declare(declare(fused::private(name, doc), weights, types), types)
        .uses_every_thread()
        .input(
            Port::new("scale")
                .doc("A factor for each filter, before its bias.")
                .types(types)
                .rank(1)
                .optional(),
        )
}

/// Completes an operator whose next input is a residual, and which names its own activation.
pub(crate) fn activated(
    operator: Operator,
    types: &[DType],
    activation: fn(&Node<'_>) -> Result<Option<Activation>>,
) -> Operator {
    let operator = declare(operator, WEIGHTS, types).uses_every_thread().infer(infer);
    operator.cpu(move |node| Conv::new(node, activation(node)?))
}

/// Declares the ports and attributes that `ConvTranspose` has too.
pub(super) fn declare(operator: Operator, weights: &str, types: &[DType]) -> Operator {
    let kernel = "The sizes of the kernel, which must be those of `W`.";
    let group = "Into how many independent groups the channels are divided.";
    window::declare(operator, true)
        .input(Port::new("X").doc("A batch, channels and spatial axes.").types(types))
        .input(Port::new("W").doc(weights).types(types))
        .input(Port::new("B").doc("A bias for each filter.").types(types).rank(1).optional())
        .output(Port::new("Y").doc("A batch, a channel for each filter, and so on.").types(types))
        .attr(Attr::new::<Option<Vec<i64>>>("kernel_shape").doc(kernel))
        .attr(Attr::new::<i64>("group").doc(group).default(1))
}

fn infer(node: &Node<'_>) -> Result<()> {
    let filters = Filters::new(node)?;
    let shape = match (node.input(0)?.shape(), node.input(1)?.shape()) {
        (Some(x), Some(w)) => Some(filters.shape(x, w, known_shape(node, 2))?),
        _ => None,
    };
    node.infer_output(0, infer_shared_type(node)?, shape.as_deref())
}

/// The attributes.
pub(crate) struct Filters {
    pub(crate) window: Window,
    pub(crate) groups: usize,
}

impl Filters {
    pub(crate) fn new(node: &Node<'_>) -> Result<Self> {
        let groups: i64 = node.attr("group")?;
        ensure!(groups > 0, "`group` must be positive, not {groups}");
        Ok(Self { window: Window::new(node)?, groups: groups as usize })
    }

    /// Checks all of the weights' shape that does not depend on the direction.
    pub(super) fn check(&self, x: &[Dim], w: &[Dim]) -> Result<()> {
        self.window.spatial(x)?;
        ensure!(w.len() == x.len(), "the weights {w:?} and the input {x:?} differ in rank");
        if let Some(kernel) = &self.window.kernel {
            let fits = shape::agree(&shape::dims(kernel), &w[2..]);
            ensure!(fits, "`kernel_shape` {kernel:?} is not that of the weights {w:?}");
        }
        let (groups, first) = (self.groups, w[0].size().unwrap_or(0));
        ensure!(first % groups == 0, "the weights {w:?} do not divide into {groups} groups");
        Ok(())
    }

    /// The channels of all groups, given those of one.
    pub(super) fn in_all_groups(&self, channels: Dim) -> Result<Dim> {
        shape::product(&[channels, self.groups.into()])
    }

    pub(crate) fn shape(&self, x: &[Dim], w: &[Dim], bias: Option<&[Dim]>) -> Result<Dims> {
        self.check(x, w)?;
        check_channels(x, self.in_all_groups(w[1])?, bias, w[0])?;
        self.window.shape(x, w[0], &w[2..])
    }

    /// Checks the shapes of a run, and tells that of its output.
    pub(super) fn convolution(&self, call: &Call<'_>) -> Result<(Sizes, Convolution)> {
        let (x, w, bias) = (call.shape(0)?, call.shape(1)?, run_dims(call, 2));
        let shape = self.shape(&shape::dims(x), &shape::dims(w), bias.as_deref())?;
        let scale = run_dims(call, SCALE).unwrap_or_else(|| shape::dims(&w[..1]));
        ensure!(shape::agree(&scale, &shape[1..2]), "the scale is {scale:?}, for {} filters", w[0]);
        let (shape, groups, slides) =
            (shape::sizes(&shape)?, self.groups, self.window.slides(x, &w[2..])?);
        Ok((shape, Convolution { groups, channels: w[1], filters: w[0] / groups, slides }))
    }
}

/// Checks the input and the bias against the channels that the weights take and give.
pub(super) fn check_channels(
    x: &[Dim],
    takes: Dim,
    bias: Option<&[Dim]>,
    gives: Dim,
) -> Result<()> {
    let fits = shape::unify(x[1], takes).is_some();
    ensure!(fits, "the weights take {takes:?} channels, but the input is {x:?}");
    let bias = bias.unwrap_or(&[Dim::UNKNOWN]);
    ensure!(shape::agree(bias, &[gives]), "the bias is {bias:?}, but there are {gives:?} filters");
    Ok(())
}

struct Conv {
    filters: Filters,
    activation: Option<Activation>,
}

impl Conv {
    fn new(node: &Node<'_>, activation: Option<Activation>) -> Result<Self> {
        Ok(Self { filters: Filters::new(node)?, activation })
    }
}

impl Kernel for Conv {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (cpu, dtype) = (Cpu::of(call), shared_type(call)?);
        let (shape, conv) = self.filters.convolution(call)?;
        if dtype != DType::F64 {
            let epilogue = epilogue(call, Ending::of(call, &shape, &self.activation)?)?;
            let (x, w) = (wide::input(call, 0)?, wide::input(call, 1)?);
            return wide::output(call, &shape, |out| match conv.filters > 2 && conv.channels > 0 {
                true => conv.by_product(cpu, x, w, epilogue, out),
                false => conv.direct(cpu, x, w, epilogue, out),
            });
        }
        wide::output::<f64>(call, &shape, |out| {
            conv.direct(
                cpu,
                call.input(0)?.data()?,
                call.input(1)?.data()?,
                epilogue(call, Ending::default())?,
                out,
            )
        })
    }
}

fn epilogue<'c, T: Number>(call: &'c Call<'_>, ending: Ending<'c, T>) -> Result<Epilogue<'c, T>> {
    Ok(Epilogue { scale: wide::optional(call, SCALE)?, bias: wide::optional(call, 2)?, ending })
}
