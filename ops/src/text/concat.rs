//! `StringConcat`.

use opweave_plugin::{Call, DType, Operator, Result};

use super::{reserve_strings, strings_port};
use crate::support::walk::Walk;
use crate::support::{known_shape, onnx, shape};

pub(super) fn operator() -> Operator {
    onnx("StringConcat", "Joins each pair of strings. The shapes broadcast.")
        .opsets(20..)
        .input(strings_port("X", "The beginnings."))
        .input(strings_port("Y", "The endings."))
        .output(strings_port("Z", "The joined strings."))
        .infer(|node| {
            let shapes = known_shape(node, 0).zip(known_shape(node, 1));
            let shape = shapes.map(|(x, y)| shape::broadcast(x, y)).transpose()?;
            node.infer_output(0, Some(DType::String), shape.as_deref())
        })
        .cpu(|_| Ok(run))
}

fn run(call: &Call<'_>) -> Result<()> {
    let (x, y) = (call.input(0)?, call.input(1)?);
    let shape = shape::sizes(&shape::broadcast(&shape::dims(x.shape()), &shape::dims(y.shape()))?)?;
    if shape.contains(&0) {
        return call.output_strings(0, &shape, [""; 0]);
    }
    reserve_strings(call, &shape)?;
    let (walk, x, y) =
        (Walk::broadcast(&shape, [x.shape(), y.shape()]), x.strings()?, y.strings()?);
    let pairs = (0..walk.len()).map(|at| walk.offsets(at)).map(|[i, j]| [x.bytes(i), y.bytes(j)]);
    let total =
        pairs.clone().fold(0_usize, |total, [x, y]| total.saturating_add(x.len() + y.len()));
    let (bytes, bounds) = (call.scratch::<u8>(total)?, call.scratch::<u64>(walk.len() + 1)?);
    let mut end = 0;
    bounds[0] = 0;
    for (pair, bound) in pairs.zip(&mut bounds[1..]) {
        for part in pair {
            bytes[end..][..part.len()].copy_from_slice(part);
            end += part.len();
        }
        *bound = end as u64;
    }
    call.output_strings(
        0,
        &shape,
        bounds.windows(2).map(|at| &bytes[at[0] as usize..at[1] as usize]),
    )
}
