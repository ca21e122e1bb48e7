//! The table of `Reduce…` operators, which differ only in how they combine elements.

use opweave_plugin::{Attr, Call, DType, Dim, Node, Operator, Port, Result};

use super::fold::{self, Fold, Groups};
use super::folds::{L1, L2, LogSum, LogSumExp, Max, Mean, Min, Prod, Sum, SumSquare};
use crate::support::cpu::Cpu;
use crate::support::list::{List, ListSource, list_port};
use crate::support::number::{Convert, NUMBERS, Number, with_type};
use crate::support::shape::{self, AxisSet, Dims, Sizes};
use crate::support::{gpu, onnx, wide};

static PTX: &str = include_str!("reduction.ptx");
/// The functions of `reduction.cu`.
const ON_CUDA: [&str; 4] = ["ReduceL2", "ReduceMax", "ReduceMean", "ReduceSum"];

pub(super) fn operators() -> Vec<Operator> {
    let ordered = [NUMBERS, &[DType::Bool]].concat();
    let table = [
        declare::<L1>("ReduceL1", "Takes the sum of absolute values along some axes.", NUMBERS),
        declare::<L2>("ReduceL2", "Takes the Euclidean norm along some axes.", NUMBERS),
        declare::<LogSum>(
            "ReduceLogSum",
            "Takes the logarithm of the sum along some axes.",
            NUMBERS,
        ),
        declare::<LogSumExp>("ReduceLogSumExp", "Takes ln Σ exp(x) along some axes.", NUMBERS),
        declare::<Max>("ReduceMax", "Takes the maximum along some axes. NaN wins.", &ordered),
        declare::<Mean>("ReduceMean", "Takes the mean along some axes.", NUMBERS),
        declare::<Min>("ReduceMin", "Takes the minimum along some axes. NaN wins.", &ordered),
        declare::<Prod>("ReduceProd", "Takes the product along some axes. Integers wrap.", NUMBERS),
        declare::<Sum>("ReduceSum", "Takes the sum along some axes. Integers wrap.", NUMBERS),
        declare::<SumSquare>(
            "ReduceSumSquare",
            "Takes the sum of squares along some axes.",
            NUMBERS,
        ),
    ];
    table.into_iter().flatten().collect()
}

fn declare<F: Fold>(name: &'static str, doc: &str, types: &[DType]) -> [Operator; 2] {
    versions(name, doc, types, reduce::<F>)
}

/// Declares an operator before and after the opset in which its axes moved to an input.
fn versions(
    name: &'static str,
    doc: &str,
    types: &[DType],
    reduce: fn(&Call<'_>, &[usize], &Groups) -> Result<()>,
) -> [Operator; 2] {
    let moved = if name == "ReduceSum" { 13 } else { 18 };
    let axes = "The axes to reduce. Without any, all are reduced.";
    let keepdims = "Whether the reduced axes stay, with size 1.";
    let noop = "Whether to reduce no axis, in place of all, if `axes` names none.";
    let operator = || {
        let operator = onnx(name, doc)
            .input(Port::new("data").doc("A tensor of any shape.").types(types))
            .output(Port::new("reduced").doc("The result, in the same type.").types(types))
            .attr(Attr::new::<bool>("keepdims").doc(keepdims).default(true))
            .infer(move |node| Reduction::new(node, moved)?.infer(node))
            .cpu(move |node| {
                let reduction = Reduction::new(node, moved)?;
                Ok(move |call: &Call<'_>| {
                    let (shape, groups) = reduction.plan(call)?;
                    reduce(call, &shape, &groups)
                })
            });
        if !ON_CUDA.contains(&name) {
            return operator;
        }
        operator.cuda(move |node| {
            gpu::require_floats(node, 1)?;
            let reduction = Reduction::new(node, moved)?;
            Ok(move |call: &Call<'_>| {
                let (shape, groups) = reduction.plan(call)?;
                launch(call, name, &shape, &groups)
            })
        })
    };
    [
        operator().opsets(..moved).attr(Attr::new::<Option<Vec<i64>>>("axes").doc(axes)),
        (operator().opsets(moved..))
            .input(list_port("axes", axes).optional())
            .attr(Attr::new::<bool>("noop_with_empty_axes").doc(noop).default(false)),
    ]
}

struct Reduction {
    axes: ListSource,
    keepdims: bool,
    noop_with_empty_axes: bool,
}

impl Reduction {
    fn new(node: &Node<'_>, moved: i64) -> Result<Self> {
        Ok(Self {
            axes: ListSource::new(node, "axes", moved, 1)?,
            keepdims: node.attr("keepdims")?,
            noop_with_empty_axes: node.opset() >= moved && node.attr("noop_with_empty_axes")?,
        })
    }

    /// The axes to reduce, and the shape that is left.
    fn resolve(&self, input: &[Dim], axes: &[i64]) -> Result<(AxisSet, Dims)> {
        let reduced = match axes {
            [] if !self.noop_with_empty_axes => AxisSet::ALL,
            _ => AxisSet::with_repeats(axes, input.len())?,
        };
        let left =
            input.iter().enumerate().filter_map(|(axis, &dim)| match reduced.contains(axis) {
                true => self.keepdims.then_some(1.into()),
                false => Some(dim),
            });
        Ok((reduced, left.collect()))
    }

    fn infer(&self, node: &Node<'_>) -> Result<()> {
        let (data, axes) = (node.input(0)?, self.axes.infer(node)?);
        let shape = match (data.shape(), axes.items()) {
            (None, _) => None,
            (Some(input), Some(axes)) => Some(self.resolve(input, axes)?.1),
            // Of several, some may be the same.
            (Some(_), None) if !self.keepdims && axes.len() > Some(1) => None,
            (Some(input), None) => self.rank(input, &axes).map(shape::unknown).transpose()?,
        };
        node.infer_output(0, data.dtype(), shape.as_deref())
    }

    /// The output's rank, for axes whose values are unknown.
    fn rank(&self, input: &[Dim], axes: &List) -> Option<usize> {
        input.len().checked_sub(if self.keepdims { 0 } else { axes.len()? })
    }

    fn plan(&self, call: &Call<'_>) -> Result<(Sizes, Groups)> {
        let (input, axes) = (call.shape(0)?, self.axes.read(call)?);
        let (reduced, left) =
            self.resolve(&shape::dims(input), axes.items().unwrap_or_default())?;
        Ok((shape::sizes(&left)?, Groups::new(input, reduced)))
    }
}

/// As [`reduce`], with the function of `reduction.cu` that has this name.
pub(super) fn launch(call: &Call<'_>, name: &str, shape: &[usize], groups: &Groups) -> Result<()> {
    let (input, (out, len)) = (gpu::input(call, 0)?, gpu::output(call, shape)?);
    let count = gpu::count(groups.reduced.len())?;
    // Every other step is a multiple of the rows' length.
    let in_quads = groups.reduces_rows() && gpu::is_aligned(&[input], &[groups.reduced.inner.size]);
    let launch = match groups.reduces_rows() {
        true => gpu::teams(PTX, name, [len, count], in_quads),
        false => gpu::teams_side_by_side(PTX, name, [len, count]),
    };
    let (kept, reduced) = (gpu::walk(&groups.kept)?, gpu::walk(&groups.reduced)?);
    let in_quads = u32::from(in_quads);
    // SAFETY: the parameters of `REDUCTION`; the two walks together cover just the input.
    unsafe {
        call.cuda()?.launch(launch, &[&input, &out, &len, &count, &in_quads, &kept, &reduced])
    }
}

/// Sets the output to the reduced first input.
pub(super) fn reduce<F: Fold>(call: &Call<'_>, shape: &[usize], groups: &Groups) -> Result<()> {
    match call.dtype(0)? {
        _ if F::NEEDS_F64 => reduce_plainly::<F, f64>(call, shape, groups),
        DType::F16 | DType::BF16 | DType::F32 => wide::output(call, shape, |out| {
            fold::vectorised::<F>(Cpu::of(call), groups, wide::input(call, 0)?, out)
        }),
        DType::F64 => reduce_plainly::<F, f64>(call, shape, groups),
        DType::U64 => reduce_plainly::<F, u64>(call, shape, groups),
        _ => reduce_plainly::<F, i64>(call, shape, groups),
    }
}

fn reduce_plainly<F: Fold, T: Number>(
    call: &Call<'_>,
    shape: &[usize],
    groups: &Groups,
) -> Result<()> {
    // The maximum of no elements is the lowest of their own type, not of the wide one.
    let initial = match call.dtype(0)? {
        _ if F::NEEDS_F64 => F::start(),
        DType::Bool => F::start::<u8>().cast(),
        dtype => with_type!(dtype, A => Ok(F::start::<A>().cast()))?,
    };
    wide::output(call, shape, |out| {
        fold::plain::<F, T>(Cpu::of(call), groups, initial, wide::input(call, 0)?, out)
    })
}
