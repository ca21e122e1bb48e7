//! `ReverseSequence`.

use opweave_plugin::{
    Attr, Call, DType, Dim, Error, Example, Node, Operator, Port, Result, ensure,
};

use super::pick;
use crate::support::{infer_like_input, known_shape, onnx, shape};

pub(super) fn operator() -> Operator {
    let lens = Port::new("sequence_lens").doc("How many steps of each sequence to reverse.");
    let example = Example::new().input([[1, 2], [3, 4]]).input([1_i64, 2]).output([[1, 4], [3, 2]]);
    onnx("ReverseSequence", "Reverses the first steps of each sequence in a batch.")
        .opsets(10..)
        .input(Port::new("input").doc("A tensor of any type, whose first axes are these two."))
        .input(lens.types(&[DType::I64]).rank(1))
        .output(Port::new("Y").doc("The result, in the same type and shape."))
        .attr(Attr::new::<i64>("batch_axis").doc("The axis of the sequences.").default(1))
        .attr(Attr::new::<i64>("time_axis").doc("The axis of their steps.").default(0))
        .example(example)
        .infer(|node| {
            if let Some((input, lens)) = known_shape(node, 0).zip(known_shape(node, 1)) {
                check(input, lens, batch_axis(node)?)?;
            }
            infer_like_input(node)
        })
        .cpu(|node| {
            let batch_axis = batch_axis(node)?;
            Ok(move |call: &Call<'_>| run(call, batch_axis))
        })
}

fn batch_axis(node: &Node<'_>) -> Result<usize> {
    match [node.attr::<i64>("batch_axis")?, node.attr("time_axis")?] {
        [0, 1] => Ok(0),
        [1, 0] => Ok(1),
        axes => Err(Error::invalid(format!("the two axes must be 0 and 1, not {axes:?}"))),
    }
}

fn check(input: &[Dim], lens: &[Dim], batch_axis: usize) -> Result<()> {
    let fits = input.len() >= 2 && shape::agree(lens, &[input[batch_axis]]);
    ensure!(fits, "`sequence_lens` is {lens:?}, but the input is {input:?}");
    Ok(())
}

fn run(call: &Call<'_>, batch_axis: usize) -> Result<()> {
    let (input, lens) = (call.shape(0)?, call.input(1)?.data::<i64>()?);
    check(&shape::dims(input), &shape::dims(call.shape(1)?), batch_axis)?;
    let steps = input[1 - batch_axis];
    if let Some(len) = lens.iter().find(|len| !(0..=steps as i64).contains(len)) {
        return Err(Error::invalid(format!(
            "the length {len} reaches an index outside {steps} steps"
        )));
    }
    let sources = call.scratch(if input.contains(&0) { 0 } else { input[0] * input[1] })?;
    for (at, source) in sources.iter_mut().enumerate() {
        let mut place = [at / input[1], at % input[1]];
        let (len, step) = (lens[place[batch_axis]] as usize, &mut place[1 - batch_axis]);
        *step = len.checked_sub(*step + 1).unwrap_or(*step);
        *source = (place[0] * input[1] + place[1]) as i64;
    }
    pick(call, sources, sources.len(), input[2..].iter().product(), input)
}
