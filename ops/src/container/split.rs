//! `SplitToSequence`.

use opweave_plugin::{Attr, Call, DType, Kernel, Node, Operator, Port, Result, Value, ensure};

use super::{infer_sequence, sequence_port, tensor_port};
use crate::support::list::{INDICES, List, ListSource};
use crate::support::shape::{self, Sizes};
use crate::support::{known_shape, onnx};

/// About what the engine needs for an item, apart from its elements.
const BYTES_PER_ITEM: usize = 128;

pub(super) fn operator() -> Operator {
    let split = "The size of each part, or one size for all but a smaller last. Without it, 1.";
    let keepdims = "Whether parts of size 1 keep the axis. With a list of sizes they always do.";
    onnx("SplitToSequence", "Cuts a tensor into a sequence of parts along one axis.")
        .opsets(11..)
        .input(tensor_port("input", "A tensor of any type."))
        .input(Port::new("split").doc(split).types(INDICES).rank(0).rank(1).optional())
        .output(sequence_port("output_sequence", "The parts, in order.").view())
        .attr(Attr::new::<i64>("axis").doc("The axis to cut.").default(0))
        .attr(Attr::new::<bool>("keepdims").doc(keepdims).default(true))
        .infer(infer)
        .cpu(Split::new)
}

fn infer(node: &Node<'_>) -> Result<()> {
    let (split, list) = (Split::new(node)?, ListSource::Input(1).infer(node)?);
    let whole = match known_shape(node, 0) {
        Some(shape) => shape[shape::axis(split.axis, shape.len())?].size(),
        None => None,
    };
    let is_scalar = known_shape(node, 1).is_some_and(<[_]>::is_empty);
    let parts = Parts::new(&list, is_scalar, whole)?;
    infer_sequence(node, parts.and_then(|parts| parts.count(whole)))
}

enum Parts<'a> {
    /// All have this size, but the last may be smaller.
    Even(usize),
    Listed(&'a [i64]),
}

impl<'a> Parts<'a> {
    /// The parts of an axis of the size `whole`, if `split` is known.
    fn new(split: &'a List, is_scalar: bool, whole: Option<usize>) -> Result<Option<Self>> {
        Ok(match split.items() {
            None => None,
            Some([]) => Some(Self::Even(1)),
            Some(&[size]) if is_scalar => {
                ensure!(size > 0, "`split` must be at least 1, not {size}");
                Some(Self::Even(size as usize))
            }
            Some(sizes) => {
                let add = |sum: usize, &size: &i64| sum.checked_add(size.try_into().ok()?);
                let fits =
                    sizes.iter().try_fold(0, add).is_some_and(|sum| sum == whole.unwrap_or(sum));
                ensure!(fits, "`split` is {sizes:?}, which are not the parts of the axis");
                Some(Self::Listed(sizes))
            }
        })
    }

    fn count(&self, whole: Option<usize>) -> Option<usize> {
        match self {
            Self::Even(size) => Some(whole?.div_ceil(*size)),
            Self::Listed(sizes) => Some(sizes.len()),
        }
    }
}

struct Split {
    axis: i64,
    keeps_axis: bool,
}

impl Split {
    fn new(node: &Node<'_>) -> Result<Self> {
        Ok(Self { axis: node.attr("axis")?, keeps_axis: node.attr("keepdims")? })
    }
}

impl Kernel for Split {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (input, list) = (call.value(0)?, ListSource::Input(1).read(call)?);
        let sizes = call.shape(0)?;
        let axis = shape::axis(self.axis, sizes.len())?;
        let (whole, is_scalar) = (sizes[axis], call.shape(1).is_ok_and(<[_]>::is_empty));
        let parts = Parts::new(&list, is_scalar, Some(whole))?.expect("a run knows every list");
        let count = parts.count(Some(whole)).unwrap_or_default();
        // An empty tensor can have any number of parts, so they must fit the memory limit.
        call.scratch::<u8>(count.saturating_mul(BYTES_PER_ITEM))?;

        let drops_axis =
            !self.keeps_axis && matches!(parts, Parts::Even(size) if size.min(whole) == 1);
        let (step, mut start, mut items) = (shape::strides(sizes)[axis], 0, Vec::new());
        for index in 0..count {
            call.cancellation().check()?;
            let mut shape = Sizes::from_slice(sizes);
            shape[axis] = match parts {
                Parts::Even(size) => size.min(whole - start),
                Parts::Listed(sizes) => sizes[index] as usize,
            };
            let (first, width) = (start.wrapping_mul(step), shape[axis].wrapping_mul(step));
            start += shape[axis];
            if drops_axis {
                shape.remove(axis);
            }
            items.push(part(call, &input, &shape, [first, width, whole.wrapping_mul(step)])?);
        }
        call.set_output(0, &call.sequence(&items)?)
    }
}

/// A tensor of this shape, which takes `width` elements from the column `first` on in each of the
/// input's rows.
fn part<'c>(
    call: &'c Call<'_>,
    input: &Value<'c>,
    shape: &[usize],
    [first, width, row_len]: [usize; 3],
) -> Result<Value<'c>> {
    let (tensor, len) = (input.tensor()?, shape.iter().product::<usize>());
    if tensor.dtype() == DType::String {
        let strings = tensor.strings()?;
        let string = |at: usize| strings.bytes(at / width * row_len + first + at % width);
        return call.new_strings(shape, (0..len).map(string));
    }
    if len == 0 || len == width {
        return input.view(if len == 0 { 0 } else { first }, shape);
    }
    let (bytes, size) = (tensor.bytes()?, tensor.dtype().size());
    let fill = |out: &mut [u8]| {
        for (out, row) in out.chunks_exact_mut(width * size).zip(bytes.chunks(row_len * size)) {
            out.copy_from_slice(&row[first * size..][..out.len()]);
        }
    };
    // SAFETY: each element becomes one of the same type.
    unsafe { call.new_bytes(tensor.dtype(), shape, fill) }
}
