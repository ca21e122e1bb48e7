//! The fused product of floats with a matrix that `DequantizeLinear` would make.

use opweave_plugin::{Attr, Call, DType, Dim, Example, Node, Operator, Port, Result, ensure};

use super::SCALES;
use super::blocks::{Blocks, Layout, Zeros};
use super::groups::{Elements, Grouping};
use super::linear::{scale_port, zero_port};
use super::nbits::{PackedBlocks, rows_shape};
use super::packed::{self, Packed, Recipe};
use super::round::Range;
use super::rule::{self, Facts, Inputs, Rule};
use crate::fused::private;
use crate::simd::Level;
use crate::support::cpu::Cpu;
use crate::support::{shape, wide};

const CODES: &[DType] = &[DType::U8, DType::I8, DType::U4, DType::I4, DType::U2, DType::I2];
const W: usize = 1;
const SCALE: usize = 2;
const ZERO: usize = 3;
const BIAS: usize = 4;

pub(super) fn operator() -> Operator {
    let w =
        "A K by N matrix, with one scale, one for each column, or one for each block of a column.";
    let example = Example::new().input([[1.0_f32, 2.0]]).input([[3_i8], [4]]).input(0.5_f32);
    let operator = private("WeightOnlyDense", "Multiplies by a quantised matrix, and adds a bias.")
        .uses_every_thread()
        .input(Port::new("X").doc("Rows of K elements.").types(SCALES))
        .input(Port::new("W").doc(w).types(CODES).rank(2))
        .input(scale_port("scale").types(SCALES))
        .input(zero_port("zero_point").types(CODES))
        .input(Port::new("B").doc("A bias for each of the N columns.").types(SCALES).optional())
        .output(Port::new("Y").doc("Rows of N elements.").types(SCALES))
        .attr(Attr::new::<bool>("transposed").doc("Whether `W` is N by K.").default(false))
        .attr(Grouping::axis_attr())
        .attr(Grouping::block_attr())
        .example(example.output([[5.5_f32]]));
    rule::implement(operator, |node| {
        let (grouping, is_transposed) = (Grouping::new(node)?, node.attr("transposed")?);
        Ok(WeightOnly { grouping, is_transposed, packed: PackedBlocks::default() })
    })
}

struct WeightOnly {
    grouping: Grouping,
    is_transposed: bool,
    packed: PackedBlocks,
}

/// Where the weights and their parameters lie.
#[derive(Clone, Copy, Debug)]
struct Source {
    layout: Layout,
    /// What makes a code of a weight's bits: its sign bit, if it has one.
    flip: u8,
    /// From one row to the next, and from one column to the next.
    steps: [usize; 2],
    /// The same for the blocks' scales and zero points.
    block_steps: [usize; 2],
}

impl Source {
    fn words(self) -> Recipe<'static, i32> {
        let (Self { layout, flip, steps, .. }, words) = (self, self.layout.words_per_block());
        Recipe::new(layout.len(layout.blocks() * words), move |tensor, packed| {
            let bytes = tensor.bytes()?;
            let mask = u8::MAX >> (8 - layout.bits);
            layout.pack(packed, &|word, column| {
                let block = word / words * layout.block;
                let first = block + word % words * layout.per_word();
                let rows = first..layout.k.min(block + layout.block).min(first + layout.per_word());
                let code = |row: usize| (bytes[row * steps[0] + column * steps[1]] ^ flip) & mask;
                rows.rev().fold(0, |word, row| word << layout.bits | i32::from(code(row)))
            });
            Ok(())
        })
    }

    fn scales(self) -> Recipe<'static, f32> {
        let Self { layout, block_steps: [down, across], .. } = self;
        Recipe::new(layout.len(layout.blocks()), move |tensor, packed| {
            let (level, scales) = (Level::new(), Elements::of(tensor)?);
            layout.pack(packed, &|row, column| scales.get(level, row * down + column * across));
            Ok(())
        })
    }

    fn zeros(self) -> Recipe<'static, u8> {
        let Self { layout, flip, block_steps: [down, across], .. } = self;
        Recipe::new(layout.len(layout.blocks()), move |tensor, packed| {
            let zeros = tensor.bytes()?;
            layout.pack(packed, &|row, column| zeros[row * down + column * across] ^ flip);
            Ok(())
        })
    }
}

impl WeightOnly {
    fn oriented<T>(&self, [rows, columns]: [T; 2]) -> [T; 2] {
        if self.is_transposed { [columns, rows] } else { [rows, columns] }
    }

    fn source(&self, dtype: DType, w: &[usize], scales: &[usize]) -> Source {
        let ([k, n], range) = (self.oriented([w[0], w[1]]), Range::of_byte(dtype));
        let (block, block_steps) = match *scales {
            _ if scales.iter().all(|&size| size == 1) => (k, [0, 0]),
            [_, columns] => (self.grouping.block.min(k), self.oriented([columns, 1])),
            _ => (k, [0, 1]),
        };
        let bits = ((range.high - range.low) as u8).count_ones() as usize;
        let (layout, flip) = (Layout { k, n, bits, block: block.max(1) }, -range.low as u8);
        Source { layout, flip, steps: self.oriented([w[1], 1]), block_steps }
    }
}

impl Rule for WeightOnly {
    fn output(&self, inputs: &Inputs) -> Result<Facts> {
        self.grouping.check(inputs, [W, SCALE, ZERO])?;
        inputs.shared_type(&[W, ZERO])?;
        if inputs.count(SCALE).is_some_and(|count| count != 1) {
            let [rows, columns] = self.oriented([0, 1]);
            let wanted = if self.grouping.block > 0 { rows } else { columns };
            let fits = shape::axis(self.grouping.axis, 2)? == wanted;
            ensure!(fits, "the scales must be for the columns, or for blocks of them");
        }
        let w = inputs.shape(W).unwrap_or(&[Dim::UNKNOWN; 2]);
        let [k, n] = self.oriented([w[0], w[1]]);
        n.size().map_or(Ok(()), |n| inputs.check_count(BIAS, "B", n))?;
        let shape = inputs.shape(0).map(|x| rows_shape(x, [k, n])).transpose()?;
        Ok((inputs.shared_type(&[0, SCALE, BIAS])?, shape))
    }

    fn prepare(&mut self, node: &Node<'_>) -> Result<()> {
        let Some((w, scales)) = packed::constant(node, W).zip(packed::constant(node, SCALE)) else {
            return Ok(());
        };
        let source = self.source(w.dtype(), w.shape(), scales.shape());
        let name = &format!("panels of blocks from {source:?}");
        self.packed.words = Packed::new(node, W, name, source.words())?;
        self.packed.scales = Packed::new(node, SCALE, name, source.scales())?;
        self.packed.bytes = Packed::new(node, ZERO, name, source.zeros())?;
        Ok(())
    }

    fn compute(&self, call: &Call<'_>, dtype: DType, shape: &[usize]) -> Result<()> {
        let source = self.source(call.dtype(W)?, call.shape(W)?, call.shape(SCALE)?);
        let matrix = Blocks {
            layout: source.layout,
            words: self.packed.words.get(call, W, source.words())?,
            scales: self.packed.scales.get(call, SCALE, source.scales())?,
            zeros: match call.has_input(ZERO) {
                true => Zeros::Bytes(self.packed.bytes.get(call, ZERO, source.zeros())?),
                false => Zeros::Same(source.flip.into()),
            },
            order: None,
        };
        let (x, bias) = (wide::input(call, 0)?, wide::optional(call, BIAS)?);
        rule::output_floats(call, dtype, shape, &|out| matrix.multiply(Cpu::of(call), x, bias, out))
    }
}
