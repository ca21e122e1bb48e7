//! Making, changing and reading a sequence, item by item.

use opweave_plugin::{Attr, Call, DType, Error, Node, Operator, Port, Result, ensure};

use super::{infer_sequence, items, len, sequence_port, tensor_port};
use crate::support::list::{INDICES, ListSource};
use crate::support::{check_scalar, infer_shared_type, known_shape, onnx, shape, shared_type};

pub(super) fn operators() -> [Operator; 6] {
    let input = || sequence_port("input_sequence", "A sequence.");
    let output = |doc| sequence_port("output_sequence", doc).view();
    let position = |doc| Port::new("position").doc(doc).types(INDICES).rank(0).rank(1);
    let dtype = "ONNX's number for the type of its tensors. It has no effect.";
    [
        onnx("SequenceEmpty", "Makes a sequence without items.")
            .output(sequence_port("output", "The sequence."))
            .attr(Attr::new::<Option<i64>>("dtype").doc(dtype))
            .infer(|node| infer_sequence(node, Some(0)))
            .cpu(|_| Ok(|call: &Call<'_>| call.set_output(0, &call.sequence(&[])?))),
        onnx("SequenceConstruct", "Makes a sequence of its inputs.")
            .input(tensor_port("inputs", "Tensors of one type.").variadic())
            .output(output("The inputs in order, without copies."))
            .infer(|node| {
                infer_shared_type(node).and(infer_sequence(node, Some(node.num_inputs())))
            })
            .cpu(|_| Ok(construct)),
        onnx("SequenceInsert", "Adds a tensor to a sequence.")
            .input(input())
            .input(tensor_port("tensor", "A tensor of the items' type."))
            .input(
                position(
                    "Before which item; from the end if negative. Without it, after the last.",
                )
                .optional(),
            )
            .output(output("The longer sequence."))
            .infer(|node| infer_change(node, 2, 1))
            .cpu(|_| Ok(insert)),
        onnx("SequenceErase", "Leaves one item out of a sequence.")
            .input(input())
            .input(
                position("Which item; from the end if negative. Without it, the last.").optional(),
            )
            .output(output("The shorter sequence."))
            .infer(|node| infer_change(node, 1, -1))
            .cpu(|_| Ok(erase)),
        onnx("SequenceAt", "Takes one tensor from a sequence.")
            .input(input())
            .input(position("Which item; from the end if negative."))
            .output(tensor_port("tensor", "That item, without a copy.").view())
            .infer(|node| check_scalar(node, 1, "position"))
            .cpu(|_| Ok(at)),
        onnx("SequenceLength", "Counts the items of a sequence.")
            .input(input())
            .output(Port::new("length").doc("Their number.").types(&[DType::I64]).rank(0))
            .infer(|node| node.infer_output(0, Some(DType::I64), Some(&[])))
            .cpu(|_| Ok(length)),
    ]
    .map(|operator| operator.opsets(11..))
}

/// Inference for a sequence that has `change` more items than the first input.
fn infer_change(node: &Node<'_>, position: usize, change: isize) -> Result<()> {
    check_scalar(node, position, "position")?;
    let len = known_shape(node, 0).and_then(|shape| shape.first()?.size());
    infer_sequence(node, len.and_then(|len| len.checked_add_signed(change)))
}

/// The position that this input holds, if the call has it.
fn position(call: &Call<'_>, input: usize) -> Result<Option<i64>> {
    if !call.has_input(input) {
        return Ok(None);
    }
    ListSource::Input(input).read(call)?.single("position")
}

fn resolve(position: i64, len: usize) -> Result<usize> {
    shape::wrap(position, len).ok_or_else(|| {
        Error::invalid(format_args!("index {position} is out of range for a sequence of {len}"))
    })
}

fn construct(call: &Call<'_>) -> Result<()> {
    shared_type(call)?;
    let items = (0..call.num_inputs()).map(|index| call.value(index));
    call.set_output(0, &call.sequence(&items.collect::<Result<Vec<_>>>()?)?)
}

fn insert(call: &Call<'_>) -> Result<()> {
    let (len, item) = (len(call)?, call.value(1)?);
    let longer = match position(call, 2)?.filter(|&position| position != len as i64) {
        None => call.append(0, &item)?,
        Some(position) => {
            let (index, mut items) = (resolve(position, len)?, items(call)?);
            items.insert(index, item);
            call.sequence(&items)?
        }
    };
    call.set_output(0, &longer)
}

fn erase(call: &Call<'_>) -> Result<()> {
    let (index, mut items) = (resolve(position(call, 1)?.unwrap_or(-1), len(call)?)?, items(call)?);
    items.remove(index);
    call.set_output(0, &call.sequence(&items)?)
}

fn at(call: &Call<'_>) -> Result<()> {
    let index = resolve(position(call, 1)?.unwrap_or_default(), len(call)?)?;
    let item = call.value(0)?.item(index)?;
    let dtype = item.tensor()?.dtype();
    ensure!(!dtype.is_container(), "the items must be tensors, not {dtype}s");
    call.set_output(0, &item)
}

fn length(call: &Call<'_>) -> Result<()> {
    call.output(0, &[])?[0] = len(call)? as i64;
    Ok(())
}
