//! Weights that are several N by K matrices, such as one for each direction or each expert.

use opweave_plugin::{Block, Call, Node, Result, Shared};

use super::gemm;
use super::operand::{self, Right};
use super::product::{Pass, Product};
use crate::simd::Level;
use crate::support::cpu::Cpu;
use crate::support::wide;

/// An input of rank 3, which is packed once if it is a constant.
pub(crate) struct Stack {
    input: usize,
    /// The proportions of two parts of each matrix's rows, which are multiplied by separately.
    shares: [usize; 2],
    packed: Option<Shared<Block<f32>>>,
}

impl Stack {
    /// The shares of matrices that are not divided.
    pub(crate) const WHOLE: [usize; 2] = [1, 0];

    pub(crate) fn new(node: &Node<'_>, input: usize, shares: [usize; 2]) -> Result<Self> {
        let mut stack = Self { input, shares, packed: None };
        let constant = node.input(input)?.value();
        let Some(weights) = constant.filter(|it| it.shape().len() == 3 && !it.is_empty()) else {
            return Ok(stack);
        };
        let layout = Layout::new(weights.shape(), shares);
        let name = format!("transposed panels of {:?} rows", layout.heights);
        stack.packed = Some(node.shared_block(input, &name, layout.len(), |packed| {
            let Ok(data) = weights.data() else {
                let mut copy = node.block(weights.len())?;
                return wide::read(weights, &mut copy).map(|()| layout.pack(&copy, packed));
            };
            layout.pack(data, packed);
            Ok(())
        })?);
        node.release_input(input)?;
        Ok(stack)
    }

    /// The matrices of a run, whose shape has been checked.
    pub(crate) fn panels<'c>(&'c self, call: &'c Call<'_>) -> Result<Panels<'c>> {
        let shape = call.shape(self.input)?;
        let layout = Layout::new(shape, self.shares);
        let data: &[f32] = match &self.packed {
            Some(packed) => packed,
            None if shape.contains(&0) => &[],
            None => {
                let packed = call.scratch(layout.len())?;
                layout.pack(wide::input(call, self.input)?, packed);
                packed
            }
        };
        Ok(Panels { layout, data })
    }
}

#[derive(Clone, Copy)]
struct Layout {
    level: Level,
    matrices: usize,
    heights: [usize; 2],
    depth: usize,
}

impl Layout {
    fn new(shape: &[usize], [first, second]: [usize; 2]) -> Self {
        let last = shape[1] / (first + second) * second;
        let heights = [shape[1] - last, last];
        Self { level: Level::new(), matrices: shape[0], heights, depth: shape[2] }
    }

    /// The room of each packed part.
    fn lens(self) -> [usize; 2] {
        self.heights.map(|height| operand::Panels::new(self.level, height).len(self.depth))
    }

    fn len(self) -> usize {
        self.matrices * self.lens().iter().sum::<usize>()
    }

    fn pack(self, mut from: &[f32], mut to: &mut [f32]) {
        for (height, len) in
            (0..self.matrices).flat_map(|_| self.heights.into_iter().zip(self.lens()))
        {
            let part = from.split_off(..height * self.depth).zip(to.split_off_mut(..len));
            let (from, to) = part.expect("both have room for every part");
            operand::pack_transposed(self.level, from, self.depth, to);
        }
    }
}

/// A [`Stack`] that is ready to be multiplied by.
#[derive(Clone, Copy)]
pub(crate) struct Panels<'a> {
    layout: Layout,
    data: &'a [f32],
}

impl Panels<'_> {
    /// Fills `out` with the rows of `x` times the transpose of a part of a matrix.
    pub(crate) fn multiply(
        self,
        cpu: Cpu<'_>,
        [matrix, part]: [usize; 2],
        pass: Pass,
        x: &[f32],
        out: &mut [f32],
    ) -> Result<()> {
        if out.is_empty() {
            return Ok(());
        }
        let (n, [first, second]) = (self.layout.heights[part], self.layout.lens());
        let panels =
            &self.data[matrix * (first + second) + part * first..][..[first, second][part]];
        let product = Product { pass, ..Product::single(out.len() / n, self.layout.depth, n) };
        gemm::multiply(cpu, &product, x, Right::Packed(panels), out)
    }
}
