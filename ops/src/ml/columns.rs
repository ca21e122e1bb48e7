//! `ArrayFeatureExtractor` and `FeatureVectorizer`, which pick and join columns.

use opweave_plugin::{
    Attr, Call, DType, Dim, Element, Error, Example, Node, Operator, Port, Result, ensure,
};

use super::{FEATURES, check_len, f32_port, ints};
use crate::support::cpu::Cpu;
use crate::support::number::with_type;
use crate::support::shape::{self, Dims};
use crate::support::{known_shape, ml, wide};

pub(super) fn operators() -> [Operator; 2] {
    let types = [FEATURES, &[DType::String]].concat();
    let picked = "`X` with one element of its last axis for each index. A vector gives one row.";
    let extractor = ml("ArrayFeatureExtractor", "Picks elements along the last axis.")
        .input(Port::new("X").doc("A tensor with at least one axis.").types(&types))
        .input(Port::new("Y").doc("The indices, from 0, in any shape.").types(&[DType::I64]))
        .output(Port::new("Z").doc(picked).types(&types))
        .example(Example::new().input([[1.0_f32, 2.0]]).input([1_i64]).output([[2.0_f32]]))
        .infer(|node| {
            let count = known_shape(node, 1).map_or(Ok(Dim::UNKNOWN), shape::product)?;
            let shape = known_shape(node, 0).map(|x| extracted_shape(x, count)).transpose()?;
            node.infer_output(0, node.input(0)?.dtype(), shape.as_deref())
        })
        .cpu(|_| Ok(extract));
    let widths = "How many columns each input gets. It is cut, or padded with zeros.";
    let inputs = Port::new("X").doc("Tensors of N rows, or vectors for one row.").types(FEATURES);
    let vectorizer = ml("FeatureVectorizer", "Joins the features of several tensors.")
        .input(inputs.variadic())
        .output(f32_port("Y", "N rows of all the features.").rank(2))
        .attr(Attr::new::<Vec<i64>>("inputdimensions").doc(widths))
        .example(
            Example::new().attr("inputdimensions", [2]).input([[1_i64]]).output([[1.0_f32, 0.0]]),
        )
        .infer(|node| {
            let inputs = (0..node.num_inputs()).filter_map(|index| known_shape(node, index));
            let shape = joined_shape(inputs, &read_widths(node)?)?;
            node.infer_output(0, Some(DType::F32), Some(&shape))
        })
        .cpu(|node| {
            let widths = read_widths(node)?;
            Ok(move |call: &Call<'_>| join(call, &widths))
        });
    [extractor, vectorizer]
}

fn extracted_shape(x: &[Dim], count: Dim) -> Result<Dims> {
    let (_, rows) = x.split_last().ok_or_else(|| Error::invalid("`X` must have an axis"))?;
    let mut shape = if rows.is_empty() { shape::dims(&[1]) } else { rows.into() };
    shape.push(count);
    shape::count(&shape).map(|_| shape)
}

fn extract(call: &Call<'_>) -> Result<()> {
    let (x, indices) = (call.input(0)?, call.input(1)?.data::<i64>()?);
    let shape = shape::sizes(&extracted_shape(&shape::dims(x.shape()), indices.len().into())?)?;
    let width = x.shape()[x.shape().len() - 1];
    for &index in indices {
        ensure!(
            (0..width as i64).contains(&index),
            "index {index} is out of range for size {width}"
        );
    }
    if let Ok(strings) = x.strings() {
        let source = |at: usize| at / indices.len() * width + indices[at % indices.len()] as usize;
        let picked = (0..shape.iter().product()).map(|at| strings.bytes(source(at)));
        return call.output_strings(0, &shape, picked);
    }
    with_type!(x.dtype(), T in [f32, f64, i32, i64] => {
        pick::<T>(Cpu::of(call), x.data()?, width, indices, call.output(0, &shape)?)
    })
}

fn pick<T: Element>(
    cpu: Cpu<'_>,
    x: &[T],
    width: usize,
    indices: &[i64],
    out: &mut [T],
) -> Result<()> {
    cpu.split(out, indices.len(), 8, &|start, out| {
        let rows = x[start / indices.len() * width..].chunks_exact(width);
        for (out, row) in out.chunks_exact_mut(indices.len()).zip(rows) {
            out.iter_mut().zip(indices).for_each(|(out, &index)| *out = row[index as usize]);
        }
        Ok(())
    })
}

fn read_widths(node: &Node<'_>) -> Result<Vec<usize>> {
    let widths = ints(node, "inputdimensions")?;
    check_len("inputdimensions", widths.len(), node.num_inputs())?;
    let fits = widths.iter().all(|&width| u32::try_from(width).is_ok());
    ensure!(fits, "`inputdimensions` cannot be {widths:?}");
    Ok(widths.into_iter().map(|width| width as usize).collect())
}

fn joined_shape(inputs: impl Iterator<Item: AsRef<[Dim]>>, widths: &[usize]) -> Result<[Dim; 2]> {
    let mut rows = Dim::UNKNOWN;
    for input in inputs {
        let own = match *input.as_ref() {
            [] => return Err(Error::invalid("each input must have an axis")),
            [_] => 1.into(),
            [own, ..] => own,
        };
        let differ = || Error::invalid(format_args!("the inputs have {rows:?} and {own:?} rows"));
        rows = shape::unify(own, rows).ok_or_else(differ)?;
    }
    let shape = [rows, widths.iter().sum::<usize>().into()];
    shape::count(&shape).map(|_| shape)
}

fn join(call: &Call<'_>, widths: &[usize]) -> Result<()> {
    let shapes = (0..widths.len()).map(|index| call.shape(index).map(shape::dims));
    let shape = shape::sizes(&joined_shape(shapes.collect::<Result<Vec<_>>>()?.iter(), widths)?)?;
    let (out, mut start) = (call.output::<f32>(0, &shape)?, 0);
    out.fill(0.0);
    for (index, &width) in widths.iter().enumerate() {
        let x = wide::input::<f32>(call, index)?;
        if !x.is_empty() && width > 0 {
            let own = x.len() / shape[0];
            for (out, row) in out.chunks_exact_mut(shape[1]).zip(x.chunks_exact(own)) {
                out[start..][..own.min(width)].copy_from_slice(&row[..own.min(width)]);
            }
        }
        start += width;
    }
    Ok(())
}
