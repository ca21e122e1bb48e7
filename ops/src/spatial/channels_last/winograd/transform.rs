//! The three linear maps of F(4×4, 3×3), which evaluate polynomials at 0, ±1, ±2 and infinity and
//! interpolate their product. Each lane of a vector is a channel of its own.
//!
//! The map of the weights runs most often on small images, so its fractions are moved to the last.

use crate::simd::{Floats, Simd};

/// The side of a tile of the output, and of the patch of the input that it depends on.
pub(super) const TILE: usize = 4;
pub(super) const PATCH: usize = TILE + 2;
/// The products that a tile takes for each pair of channels, in place of 144.
pub(super) const POINTS: usize = PATCH * PATCH;

/// Applies a map from `$from` to `$to` numbers to the columns of a square, and then to the rows.
macro_rules! both_ways {
    ($(#[$doc:meta])* $name:ident, $line:ident: $from:expr => $to:expr) => {
        $(#[$doc])*
        #[inline(always)]
        pub(super) fn $name<S: Simd>(
            simd: S,
            load: impl Fn(usize, usize) -> Floats<S>,
            mut store: impl FnMut(usize, usize, Floats<S>),
        ) {
            let zero = Floats::splat(simd, 0.0);
            let mut half = [[zero; $from]; $to];
            for column in 0..$from {
                let mut line = [zero; $from];
                for row in 0..$from {
                    line[row] = load(row, column);
                }
                let line = $line::<S>(line);
                for row in 0..$to {
                    half[row][column] = line[row];
                }
            }
            for row in 0..$to {
                let line = $line::<S>(half[row]);
                for column in 0..$to {
                    store(row, column, line[column]);
                }
            }
        }
    };
}

both_ways!(
    /// From a patch of the input to its points.
    patch, patch_line: PATCH => PATCH
);
both_ways!(
    /// From a kernel to its points.
    kernel, kernel_line: 3 => PATCH
);
both_ways!(
    /// From the sums of products at the points to a tile of the output.
    tile, tile_line: PATCH => TILE
);

#[inline(always)]
fn patch_line<S: Simd>([a, b, c, d, e, f]: [Floats<S>; PATCH]) -> [Floats<S>; PATCH] {
    let (even_1, odd_1, even_2, odd_2) = (c.mul_add(-4.0, e), b.mul_add(-4.0, d), e - c, d - b);
    [
        (a - c).mul_add(4.0, even_2),
        even_1 + odd_1,
        even_1 - odd_1,
        odd_2.mul_add(2.0, even_2),
        odd_2.mul_add(-2.0, even_2),
        odd_2.mul_add(-4.0, f - d),
    ]
}

#[inline(always)]
fn kernel_line<S: Simd>([a, b, c]: [Floats<S>; 3]) -> [Floats<S>; PATCH] {
    let (even_1, even_2) = (a + c, c.mul_add(4.0, a));
    [a, even_1 + b, even_1 - b, b.mul_add(2.0, even_2), b.mul_add(-2.0, even_2), c]
}

#[inline(always)]
fn tile_line<S: Simd>([a, b, c, d, e, f]: [Floats<S>; PATCH]) -> [Floats<S>; TILE] {
    let (even_1, odd_1) = ((b + c) * (-1.0 / 6.0), (b - c) * (-1.0 / 6.0));
    let (even_2, odd_2) = (d + e, d - e);
    [
        even_2.mul_add(1.0 / 24.0, a.mul_add(0.25, even_1)),
        odd_2.mul_add(1.0 / 12.0, odd_1),
        even_2.mul_add(1.0 / 6.0, even_1),
        odd_2.mul_add(1.0 / 3.0, odd_1 + f),
    ]
}
