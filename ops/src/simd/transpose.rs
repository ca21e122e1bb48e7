//! Transposes matrices of 32-bit elements, a square of vectors at a time.

use std::slice;

use super::{Floats, Level, MAX_LANES, Simd, dispatch};

/// Sets `to[column * steps[1] + row]` to `from[row * steps[0] + column]`.
pub(crate) fn transpose(
    level: Level,
    from: &[f32],
    to: &mut [f32],
    sizes: [usize; 2],
    steps: [usize; 2],
) {
    // SAFETY: any four bytes are an `f32`, and the other way round.
    let (from, to) = unsafe {
        let from = slice::from_raw_parts(from.as_ptr().cast(), from.len());
        (from, slice::from_raw_parts_mut(to.as_mut_ptr().cast(), to.len()))
    };
    transpose_words(level, from, to, sizes, steps);
}

/// The same for elements of any type.
pub(crate) fn transpose_words(
    level: Level,
    from: &[[u8; 4]],
    to: &mut [[u8; 4]],
    [rows, columns]: [usize; 2],
    steps: [usize; 2],
) {
    if rows == 0 || columns == 0 {
        return;
    }
    assert!(
        (rows - 1) * steps[0] + columns <= from.len()
            && (columns - 1) * steps[1] + rows <= to.len()
    );
    // Most lanes of a square would be idle, as for the colours of a picture.
    if rows <= 4 {
        return (0..rows).for_each(|row| {
            let pairs = to[row..].chunks_mut(steps[1]).zip(&from[row * steps[0]..][..columns]);
            pairs.for_each(|(to, from)| to[0] = *from);
        });
    }
    let (from, to) = (from.as_ptr().cast(), to.as_mut_ptr().cast());
    // SAFETY: the assertion.
    dispatch!(level, simd => unsafe { squares(simd, from, to, [rows, columns], steps) });
}

/// # Safety
/// Both matrices are there.
#[inline(always)]
unsafe fn squares<S: Simd>(
    simd: S,
    from: *const f32,
    to: *mut f32,
    sizes: [usize; 2],
    steps: [usize; 2],
) {
    for column in (0..sizes[1]).step_by(S::LANES) {
        for row in (0..sizes[0]).step_by(S::LANES) {
            let (rows, columns) = (sizes[0] - row, sizes[1] - column);
            // SAFETY: the square ends where the matrices do.
            unsafe {
                let (from, to) =
                    (from.add(row * steps[0] + column), to.add(column * steps[1] + row));
                match rows.min(columns) >= S::LANES {
                    true => square(simd, from, to, [S::LANES; 2], steps),
                    false => square(simd, from, to, [rows, columns], steps),
                }
            }
        }
    }
}

/// # Safety
/// As for [`squares`]. It moves at most a vector of rows and of columns.
#[inline(always)]
unsafe fn square<S: Simd>(
    simd: S,
    from: *const f32,
    to: *mut f32,
    [rows, columns]: [usize; 2],
    steps: [usize; 2],
) {
    let mut lines = [Floats::splat(simd, 0.0); MAX_LANES];
    for (row, line) in lines[..S::LANES].iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        *line = unsafe { Floats::read(simd, from.add(row.min(rows - 1) * steps[0]), columns) };
    }
    for _ in 0..S::LANES.ilog2() {
        let before = lines;
        for at in 0..S::LANES / 2 {
            [lines[2 * at], lines[2 * at + 1]] = before[at].interleave(before[at + S::LANES / 2]);
        }
    }
    for (column, line) in lines[..S::LANES].iter().enumerate() {
        if column < columns {
            // SAFETY: the caller's promise.
            unsafe { line.write(to.add(column * steps[1]), rows) };
        }
    }
}
