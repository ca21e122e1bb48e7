//! `com.microsoft.CDist`, and the squared distances that it shares with support vector machines.

use opweave_plugin::{
    Attr, Call, DType, Dim, Error, Example, Node, Operator, Port, Result, ensure,
};

use crate::support::cpu::Cpu;
use crate::support::number::{Convert, Number};
use crate::support::wide::{self, with_float};
use crate::support::{infer_shared_type, known_shape, microsoft, shape, shared_type};

/// How many vectors are measured against at once.
const LANES: usize = 16;

pub(super) fn operator() -> Operator {
    let port = |name, doc| Port::new(name).doc(doc).types(&[DType::F32, DType::F64]).rank(2);
    let metric = Attr::new::<String>("metric").doc("`euclidean`, or its square, `sqeuclidean`.");
    microsoft("CDist", "Measures the distance from each row of one matrix to each of another.")
        .costly()
        .input(port("A", "M by K."))
        .input(port("B", "N by K."))
        .output(port("C", "M by N."))
        .attr(metric.default("sqeuclidean"))
        .example(Example::new().input([[1.0_f32, 2.0]]).input([[0.0_f32, 0.0]]).output([[5.0_f32]]))
        .infer(|node| {
            let [a, b] = [0, 1].map(|index| known_shape(node, index).unwrap_or(&[Dim::UNKNOWN; 2]));
            node.infer_output(0, infer_shared_type(node)?, Some(&output_shape(a, b)?))
        })
        .cpu(|node| {
            let root = takes_root(node)?;
            Ok(move |call: &Call<'_>| with_float!(shared_type(call)?, T => run::<T>(call, root)))
        })
}

fn takes_root(node: &Node<'_>) -> Result<bool> {
    match &*node.attr::<String>("metric")? {
        "euclidean" => Ok(true),
        "sqeuclidean" => Ok(false),
        other => Err(Error::unsupported(format_args!("the metric {other:?} is not supported"))),
    }
}

fn output_shape(a: &[Dim], b: &[Dim]) -> Result<[Dim; 2]> {
    ensure!(shape::agree(&a[1..], &b[1..]), "the rows of {a:?} and {b:?} differ in length");
    shape::count(&[a[0], b[0]]).map(|_| [a[0], b[0]])
}

fn run<T: Number>(call: &Call<'_>, takes_root: bool) -> Result<()> {
    let (a, b) = (call.input(0)?, call.input(1)?);
    let shape = shape::sizes(&output_shape(&shape::dims(a.shape()), &shape::dims(b.shape()))?)?;
    wide::output(call, &shape, |out: &mut [T]| {
        let features = a.shape()[1];
        if features == 0 {
            out.fill(T::default());
            return Ok(());
        }
        let packed = call.scratch(packed_len(shape[1], features))?;
        pack(b.data()?, features, packed);
        squared_distances(Cpu::of(call), a.data()?, packed, features, out)?;
        if takes_root {
            out.iter_mut().for_each(|x| *x = x.cast::<f64>().sqrt().cast());
        }
        Ok(())
    })
}

pub(super) fn packed_len(vectors: usize, features: usize) -> usize {
    vectors.next_multiple_of(LANES) * features
}

/// Lays out groups of vectors feature by feature.
pub(super) fn pack<T: Number>(vectors: &[T], features: usize, packed: &mut [T]) {
    packed.fill(T::default());
    for (index, vector) in vectors.chunks_exact(features).enumerate() {
        let lane = packed[index / LANES * LANES * features + index % LANES..].iter_mut();
        lane.step_by(LANES).zip(vector).for_each(|(to, &from)| *to = from);
    }
}

/// Measures each row of `x` against each vector. It sums squared differences, since expanding them
/// into a matrix product would lose the small distances, which matter most.
pub(super) fn squared_distances<T: Number>(
    cpu: Cpu<'_>,
    x: &[T],
    packed: &[T],
    features: usize,
    out: &mut [T],
) -> Result<()> {
    let width = out.len() / (x.len() / features);
    cpu.split(out, width, 4 * features, &|start, out| {
        let rows = x[start / width * features..].chunks_exact(features);
        for (out, row) in out.chunks_exact_mut(width).zip(rows) {
            for (out, group) in out.chunks_mut(LANES).zip(packed.chunks_exact(LANES * features)) {
                let mut sums = [T::default(); LANES];
                for (&x, lanes) in row.iter().zip(group.as_chunks::<LANES>().0) {
                    for (sum, &other) in sums.iter_mut().zip(lanes) {
                        *sum = sum.add(x.sub(other).mul(x.sub(other)));
                    }
                }
                out.copy_from_slice(&sums[..out.len()]);
            }
        }
        Ok(())
    })
}
