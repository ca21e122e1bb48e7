//! `MatMulNBits`.

use opweave_plugin::{
    Array, Attr, Call, DType, Dim, Error, Example, Node, Operator, Port, Result, ensure,
};

use super::blocks::{Blocks, Layout, Zeros};
use super::groups::{Elements, size_attr};
use super::packed::{self, Packed, Recipe};
use super::rule::{self, Facts, Inputs, OnCuda, Rule};
use super::{SCALES, cuda};
use crate::simd::Level;
use crate::support::cpu::Cpu;
use crate::support::gpu::{self, Device};
use crate::support::shape::{self, Dims};
use crate::support::{microsoft, wide};

const B: usize = 1;
const SCALE: usize = 2;
const ZERO: usize = 3;
const ORDER: usize = 4;
const BIAS: usize = 5;

pub(super) fn operator() -> Operator {
    let doc = "Multiplies floats by a matrix of 2, 4 or 8-bit weights, whose columns have a scale \
               and a zero point for each block.";
    let b = "For each of N columns and each of its blocks, the weights, packed from the low end of \
             a byte. If it is empty, all weights are 0.";
    let zeros = "For each column, its zero points: floats, or packed like `B` into whole bytes. \
                 Without it, the middle of the range.";
    let order = "For each of K rows, the block whose scale and zero point it takes.";
    let accuracy =
        "With 4, and weights of 4 bits, the CPU rounds each block of `A` to 8 bits first.";
    let int = |name, doc| Attr::new::<i64>(name).doc(doc);
    let example = Example::new().attr("K", 2).attr("N", 1).attr("block_size", 16);
    let example = example.input([[1.0_f32, 2.0]]).input(Array::new([1, 1, 8], [0xa9_u8; 8]));
    let operator = declare(microsoft("MatMulNBits", doc))
        .input(Port::new("B").doc(b).types(&[DType::U8]))
        .input(Port::new("scales").doc("For each column, the scale of each block.").types(SCALES))
        .input(
            Port::new("zero_points").doc(zeros).types(&[SCALES, &[DType::U8]].concat()).optional(),
        )
        .input(Port::new("g_idx").doc(order).types(&[DType::I32]).optional())
        .input(Port::new("bias").doc("A number to add to each column.").types(SCALES).optional())
        .attr(int("bits", "The bits of a weight: 2, 4 or 8.").default(4))
        .attr(int("accuracy_level", accuracy).default(0))
        .attr(int("weight_prepacked", "Must be 0. Other values are layouts for CUDA.").default(0))
        .example(example.input([0.5_f32]).output([[2.5_f32]]));
    rule::implement_with_cuda(operator, NBits::new)
}

/// Declares the first input, the output and the sizes, which `MatMulBnb4` has too.
pub(super) fn declare(operator: Operator) -> Operator {
    let int = |name, doc| Attr::new::<i64>(name).doc(doc);
    operator
        .costly()
        .uses_every_thread()
        .input(Port::new("A").doc("Rows of K elements.").types(SCALES))
        .output(Port::new("Y").doc("Rows of N elements.").types(SCALES))
        .attr(int("K", "The rows of the weights."))
        .attr(int("N", "The columns of the weights."))
        .attr(int("block_size", "How many weights share a scale: a power of two, at least 16."))
}

/// Reads the sizes, of which no product overflows.
pub(super) fn layout(node: &Node<'_>, bits: usize) -> Result<Layout> {
    let [k, n, block] = ["K", "N", "block_size"].map(|name| size_attr(node, name));
    let (k, n, block) = (k?, n?, block?);
    let is_fine = block >= 16 && block.is_power_of_two();
    ensure!(is_fine, "`block_size` must be a power of two from 16 on, not {block}");
    shape::count(&[shape::dim(k.next_multiple_of(block).max(block))?, n.into(), 64.into()])?;
    Ok(Layout { k, n, bits, block })
}

/// The shape of rows of K elements times a K by N matrix.
pub(super) fn rows_shape(a: &[Dim], [k, n]: [Dim; 2]) -> Result<Dims> {
    let fits = a.last().is_some_and(|&last| shape::unify(last, k).is_some());
    ensure!(fits, "cannot multiply {a:?} by {:?}: the inner sizes differ", [k, n]);
    let shape: Dims = a[..a.len() - 1].iter().copied().chain([n]).collect();
    shape::count(&shape).map(|_| shape)
}

/// The three parts of a packed matrix. Its zero points are bytes or floats.
#[derive(Default)]
pub(super) struct PackedBlocks {
    pub(super) words: Packed<i32>,
    pub(super) scales: Packed<f32>,
    pub(super) bytes: Packed<u8>,
    pub(super) floats: Packed<f32>,
}

struct NBits {
    layout: Layout,
    may_round: bool,
    packed: PackedBlocks,
}

impl NBits {
    fn new(node: &Node<'_>) -> Result<Self> {
        let bits = size_attr(node, "bits")?;
        ensure!(matches!(bits, 2 | 4 | 8), "`bits` must be 2, 4 or 8, not {bits}");
        if node.attr::<i64>("weight_prepacked")? != 0 {
            return Err(Error::unsupported(
                "weights that are prepacked for CUDA are not supported",
            ));
        }
        let may_round = node.attr::<i64>("accuracy_level")? == 4;
        Ok(Self { layout: layout(node, bits)?, may_round, packed: PackedBlocks::default() })
    }

    /// The bytes of a column's packed zero points.
    fn zero_bytes(&self) -> usize {
        (self.layout.blocks() * self.layout.bits).div_ceil(8)
    }

    fn check_weights(&self, inputs: &Inputs) -> Result<()> {
        let (Layout { k, n, bits, block }, blocks) = (self.layout, self.layout.blocks());
        // An empty `B` needs nothing else.
        if inputs.count(B).is_none_or(|count| count == 0) {
            return Ok(());
        }
        inputs.check_count(B, "B", n * blocks * block * bits / 8)?;
        inputs.check_count(SCALE, "scales", n * blocks)?;
        if let Some(dtype) = inputs.dtype(ZERO) {
            let len = if dtype == DType::U8 { self.zero_bytes() } else { blocks };
            inputs.check_count(ZERO, "zero_points", n * len)?;
        }
        match inputs.count(ORDER) {
            Some(padded) if padded == blocks * block => Ok(()),
            _ => inputs.check_count(ORDER, "g_idx", k),
        }
    }

    fn words(&self) -> Recipe<'static, i32> {
        let (layout, rows) = (self.layout, self.layout.blocks() * self.layout.words_per_block());
        Recipe::new(layout.len(rows), move |tensor, packed| {
            let words = tensor.bytes()?.as_chunks().0;
            layout.pack(packed, &|row, column| i32::from_le_bytes(words[column * rows + row]));
            Ok(())
        })
    }

    fn floats(&self) -> Recipe<'static, f32> {
        let (layout, rows) = (self.layout, self.layout.blocks());
        Recipe::new(layout.len(rows), move |tensor, packed| {
            let (level, floats) = (Level::new(), Elements::of(tensor)?);
            layout.pack(packed, &|row, column| floats.get(level, column * rows + row));
            Ok(())
        })
    }

    fn bytes(&self) -> Recipe<'static, u8> {
        let (layout, step) = (self.layout, self.zero_bytes());
        Recipe::new(layout.len(layout.blocks()), move |tensor, packed| {
            let (bytes, bits) = (tensor.bytes()?, layout.bits);
            layout.pack(packed, &|row, column| {
                bytes[column * step + row * bits / 8] >> (row * bits % 8) & u8::MAX >> (8 - bits)
            });
            Ok(())
        })
    }

    fn matrix<'c>(&'c self, call: &'c Call<'_>) -> Result<Blocks<'c>> {
        let (layout, packed) = (self.layout, &self.packed);
        let zeros = match call.dtype(ZERO).ok() {
            None => Zeros::Same((1 << (layout.bits - 1)) as f32),
            Some(DType::U8) => Zeros::Bytes(packed.bytes.get(call, ZERO, self.bytes())?),
            Some(_) => Zeros::Floats(packed.floats.get(call, ZERO, self.floats())?),
        };
        let (order, blocks) = (wide::optional::<i32>(call, ORDER)?, layout.blocks());
        for &index in order.iter().flat_map(|order| &order[..layout.k]) {
            let fits = usize::try_from(index).is_ok_and(|index| index < blocks);
            ensure!(fits, "the index {index} in `g_idx` is out of range for {blocks} blocks");
        }
        let words = packed.words.get(call, B, self.words())?;
        let scales = packed.scales.get(call, SCALE, self.floats())?;
        Ok(Blocks { layout, words, scales, zeros, order })
    }
}

impl Rule for NBits {
    fn output(&self, inputs: &Inputs) -> Result<Facts> {
        let Layout { k, n, .. } = self.layout;
        self.check_weights(inputs)?;
        inputs.check_count(BIAS, "bias", n)?;
        let shape = inputs.shape(0).map(|a| rows_shape(a, [k.into(), n.into()])).transpose()?;
        Ok((inputs.shared_type(&[0, SCALE, BIAS])?, shape))
    }

    fn prepare(&mut self, node: &Node<'_>) -> Result<()> {
        // The rule has checked every constant if `B` is one.
        if packed::constant(node, B).is_none() {
            return Ok(());
        }
        let name = &format!("panels of blocks for {:?}", self.layout);
        self.packed.words = Packed::new(node, B, name, self.words())?;
        self.packed.scales = Packed::new(node, SCALE, name, self.floats())?;
        match packed::constant(node, ZERO).map(|zeros| zeros.dtype()) {
            Some(DType::U8) => self.packed.bytes = Packed::new(node, ZERO, name, self.bytes())?,
            _ => self.packed.floats = Packed::new(node, ZERO, name, self.floats())?,
        }
        Ok(())
    }

    fn compute(&self, call: &Call<'_>, dtype: DType, shape: &[usize]) -> Result<()> {
        let bias = wide::optional::<f32>(call, BIAS)?;
        rule::output_floats(call, dtype, shape, &|out| {
            if call.shape(B)?.contains(&0) {
                let bias = bias.unwrap_or(&[0.0]).iter().cycle();
                out.iter_mut().zip(bias).for_each(|(out, &bias)| *out = bias);
                return Ok(());
            }
            let (cpu, a, matrix) = (Cpu::of(call), wide::input(call, 0)?, self.matrix(call)?);
            match self.may_round && matrix.suits_bytes() {
                true => matrix.multiply_as_bytes(cpu, a, bias, out),
                false => matrix.multiply(cpu, a, bias, out),
            }
        })
    }
}

impl OnCuda for NBits {
    fn require(&self, node: &Node<'_>) -> Result<()> {
        let has_weights = packed::constant(node, B).is_some_and(|b| !b.is_empty());
        gpu::require(has_weights && !node.has_input(ORDER), "constant weights in their order")?;
        gpu::require_floats(node, 1)
    }

    fn launch(&self, call: &Call<'_>, device: Device, _: DType, shape: &[usize]) -> Result<()> {
        cuda::multiply_blocks(call, device, (self.layout, self.zero_bytes()), shape)
    }
}
