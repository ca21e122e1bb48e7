//! `Det` and `com.microsoft.Inverse`. Both eliminate with partial pivoting, in `f64`.

use opweave_plugin::{Call, Dim, Example, Operator, Port, Result, ensure};

use crate::support::cpu::{Core, Cpu};
use crate::support::number::FLOATS;
use crate::support::{infer_like_input, known_shape, microsoft, onnx, shape, wide};

pub(super) fn operators() -> [Operator; 2] {
    let declare = |operator: Operator, output| {
        operator
            .costly()
            .input(Port::new("X").doc("Square matrices, along the last two axes.").types(FLOATS))
            .output(Port::new("Y").doc(output).types(FLOATS))
    };
    let example = || Example::new().input([[0.0_f32, 2.0], [4.0, 0.0]]);
    let inverts = "Inverts each matrix. A singular one gives infinities or NaN.";
    [
        declare(onnx("Det", "Takes the determinant of each matrix."), "A number for each matrix.")
            .opsets(11..)
            .example(example().output(-8.0_f32))
            .infer(|node| {
                let shape = known_shape(node, 0).map(batch).transpose()?;
                node.infer_output(0, node.input(0)?.dtype(), shape)
            })
            .cpu(|_| Ok(determinants)),
        declare(microsoft("Inverse", inverts), "The inverses, in the same type and shape.")
            .example(example().output([[0.0_f32, 0.25], [0.5, 0.0]]))
            .infer(|node| known_shape(node, 0).map(batch).transpose().and(infer_like_input(node)))
            .cpu(|_| Ok(inverses)),
    ]
}

/// The axes before the matrices.
fn batch(x: &[Dim]) -> Result<&[Dim]> {
    let is_square = matches!(*x, [.., rows, columns] if shape::unify(rows, columns).is_some());
    ensure!(is_square, "the input must be square matrices, not {x:?}");
    Ok(&x[..x.len() - 2])
}

/// Makes `matrix` upper triangular, changes the rows of `other` likewise unless it is empty, and
/// returns the determinant.
fn eliminate(core: Core<'_>, side: usize, matrix: &mut [f64], other: &mut [f64]) -> Result<f64> {
    let mut determinant = 1.0;
    for at in 0..side {
        core.check()?;
        let size = |row: usize| matrix[row * side + at].abs();
        let best = (at..side).fold(at, |best, row| if size(row) > size(best) { row } else { best });
        if best != at {
            determinant = -determinant;
            for rows in [&mut *matrix, &mut *other].into_iter().filter(|rows| !rows.is_empty()) {
                (0..side).for_each(|column| rows.swap(at * side + column, best * side + column));
            }
        }
        let pivot = matrix[at * side + at];
        determinant *= pivot;
        for row in (at + 1..side).filter(|_| pivot != 0.0) {
            let factor = matrix[row * side + at] / pivot;
            subtract(matrix, side, row, factor, at);
            if !other.is_empty() {
                subtract(other, side, row, factor, at);
            }
        }
    }
    Ok(determinant)
}

/// Subtracts a multiple of the row `source` from another.
fn subtract(matrix: &mut [f64], side: usize, row: usize, factor: f64, source: usize) {
    let rows = [row, source].map(|row| row * side..(row + 1) * side);
    let [row, source] = matrix.get_disjoint_mut(rows).expect("they are different rows");
    row.iter_mut().zip(source).for_each(|(x, source)| *x -= factor * *source);
}

fn determinants(call: &Call<'_>) -> Result<()> {
    let (cpu, sizes, x) = (Cpu::of(call), call.shape(0)?, wide::input::<f64>(call, 0)?);
    let shape = shape::sizes(batch(&shape::dims(sizes))?)?;
    let (core, side) = (cpu.core(), sizes[sizes.len() - 1]);
    let len = side * side;
    wide::output(call, &shape, |out| {
        cpu.split_with(out, 1, len.saturating_mul(side + 8), len, &|start, out, matrix| {
            for (index, out) in (start..).zip(out) {
                matrix.copy_from_slice(&x[index * len..][..len]);
                *out = eliminate(core, side, matrix, &mut [])?;
            }
            Ok(())
        })
    })
}

fn inverses(call: &Call<'_>) -> Result<()> {
    let (cpu, sizes, x) = (Cpu::of(call), call.shape(0)?, wide::input::<f64>(call, 0)?);
    batch(&shape::dims(sizes))?;
    let (core, side) = (cpu.core(), sizes[sizes.len() - 1]);
    let len = side * side;
    wide::output::<f64>(call, sizes, |out| {
        cpu.split_with(out, len, 4 * side + 8, len, &|start, out, matrix| {
            for (x, out) in x[start..].chunks_exact(len).zip(out.chunks_exact_mut(len)) {
                matrix.copy_from_slice(x);
                out.fill(0.0);
                out.iter_mut().step_by(side + 1).for_each(|one| *one = 1.0);
                eliminate(core, side, matrix, out)?;
                for at in (0..side).rev() {
                    core.check()?;
                    out[at * side..][..side].iter_mut().for_each(|x| *x /= matrix[at * side + at]);
                    (0..at).for_each(|row| subtract(out, side, row, matrix[row * side + at], at));
                }
            }
            Ok(())
        })
    })
}
