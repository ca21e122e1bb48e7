//! The rule and the kernel that all spellings of the integer matrix product share.

use opweave_plugin::{Call, DType, Dim, Node, Result, ensure};

use super::convolve::transpose;
use super::ending::{Ending, Finished};
use super::gemm::{self, Rows, Weights};
use super::rule::{self, Affine, Facts, Inputs, Rule};
use crate::linalg::product::{Product, product_shape};
use crate::support::cpu::Cpu;
use crate::support::shape::{self, Dims};
use crate::support::wide;

/// The position of an input that an operator lacks.
pub(super) const NONE: usize = usize::MAX - 1;

/// The positions of the inputs.
#[derive(Clone, Copy)]
pub(super) struct Ports {
    /// An operand, its scale and its zero point.
    pub(super) a: [usize; 3],
    pub(super) b: [usize; 3],
    /// The zero point follows it.
    pub(super) y_scale: usize,
    /// An `i32` one is added to the sums, and a float one to the scaled sums.
    pub(super) bias: usize,
}

impl Ports {
    /// Checks the types of the zero points and the output's parameters, and tells the output's type.
    pub(super) fn output_type(&self, inputs: &Inputs) -> Result<Option<DType>> {
        let &Self { a, b, y_scale, .. } = self;
        inputs.shared_type(&[a[0], a[2]])?;
        inputs.shared_type(&[b[0], b[2]])?;
        inputs.check_per_tensor(y_scale)?;
        Ok(match (inputs.has(y_scale), inputs.has(y_scale + 1)) {
            (true, true) => inputs.dtype(y_scale + 1),
            (true, false) => Some(DType::U8),
            (false, has_zero) => {
                ensure!(!has_zero, "`y_zero_point` needs `y_scale`");
                Some(if inputs.has(b[1]) { DType::F32 } else { DType::I32 })
            }
        })
    }

    /// All of the ending that the inputs state, with one bias for each column.
    pub(super) fn ending<'c>(
        &self,
        call: &'c Call<'_>,
        dtype: DType,
        has_relu: bool,
    ) -> Result<Ending<'c>> {
        let floats = |input| wide::optional(call, input).map(Option::unwrap_or_default);
        let Affine { scale, zero, mut range } = Affine::read(call, self.y_scale, dtype)?;
        range.low = if has_relu { zero } else { range.low };
        let (a_scales, b_scales) = (floats(self.a[1])?, floats(self.b[1])?);
        let ending =
            Ending { a_scales, b_scales, y_scale: scale, y_zero: zero, range, ..Ending::PLAIN };
        Ok(match call.dtype(self.bias) {
            Ok(DType::I32) => Ending { bias: call.input(self.bias)?.data()?, ..ending },
            _ => Ending { offsets: floats(self.bias)?, ..ending },
        })
    }
}

pub(super) struct IntegerProduct {
    pub(super) ports: Ports,
    pub(super) is_transposed: [bool; 2],
    pub(super) alpha: f32,
    pub(super) has_relu: bool,
    /// ONNX Runtime's optimiser writes the scales in either order.
    pub(super) may_swap_scales: bool,
    pub(super) weights: Weights,
}

impl IntegerProduct {
    pub(super) fn new(ports: Ports) -> Self {
        let (is_transposed, has_relu, may_swap_scales, weights) = Default::default();
        Self { ports, is_transposed, alpha: 1.0, has_relu, may_swap_scales, weights }
    }

    /// The shapes of the operands, as they are multiplied.
    fn operands(&self, inputs: &Inputs) -> [Option<Dims>; 2] {
        [0, 1].map(|side| {
            let mut shape = Dims::from_slice(inputs.shape([self.ports.a, self.ports.b][side][0])?);
            if let (true, [.., rows, columns]) = (self.is_transposed[side], &mut shape[..]) {
                std::mem::swap(rows, columns);
            }
            Some(shape)
        })
    }

    /// The ports, with the scale for rows on the left and that for columns on the right.
    fn ports(&self, inputs: &Inputs) -> Ports {
        let mut ports = self.ports;
        let varies = |input, from_end| {
            let sizes = inputs.sizes(input).unwrap_or_default();
            sizes.iter().rev().nth(from_end).is_some_and(|&size| size != 1)
        };
        if self.may_swap_scales && (varies(ports.a[1], 0) || varies(ports.b[1], 1)) {
            (ports.a[1], ports.b[1]) = (ports.b[1], ports.a[1]);
        }
        ports
    }

    fn multiply<T: Finished>(&self, call: &Call<'_>, dtype: DType, out: &mut [T]) -> Result<()> {
        let (cpu, inputs) = (Cpu::of(call), Inputs::of_call(call));
        let ports = self.ports(&inputs);
        let [a, b] = self.operands(&inputs).map(|shape| shape::sizes(&shape.unwrap_or_default()));
        let (Product { m, k, n, batch, .. }, _) = Product::new(&a?, &b?)?;
        let (a, mut ending) = self.left(call, ports, ports.ending(call, dtype, self.has_relu)?)?;
        if ending.bias.len() > 1 && (ending.bias.len() != n || m == n) {
            let steps = shape::broadcast_steps::<2>(call.shape(ports.bias)?);
            let all = call.scratch(m * n)?;
            for (at, bias) in all.iter_mut().enumerate() {
                *bias = ending.bias[at / n * steps[0] + at % n * steps[1]];
            }
            (ending.bias, ending.columns) = (all, n);
        }
        let (b, b_zeros) = (self.weights.matrices(call)?, gemm::zero_points(call, ports.b[2])?);
        out.chunks_exact_mut(m * n).enumerate().try_for_each(|(index, out)| {
            let [left, right] = batch.offsets(index);
            let (bytes, zeros) = (&a.bytes[left * m * k..], of_matrix(a.zeros, left, m));
            let ending = Ending {
                a_scales: of_matrix(ending.a_scales, left, m),
                b_scales: of_matrix(ending.b_scales, right, n),
                ..ending
            };
            let (a, b_zeros) = (Rows { bytes, zeros, ..a }, of_matrix(b_zeros, right, n));
            gemm::multiply_rows(cpu, a, b.nth(right), b_zeros, &ending, out)
        })
    }

    /// The left operand as rows of bytes, and the ending with their scales.
    fn left<'c>(
        &self,
        call: &'c Call<'_>,
        ports: Ports,
        ending: Ending<'c>,
    ) -> Result<(Rows<'c>, Ending<'c>)> {
        let (cpu, a) = (Cpu::of(call), call.input(ports.a[0])?);
        if a.dtype() == DType::F32 {
            let (bytes, a_scales, zeros) =
                (call.scratch(a.len())?, call.scratch(1)?, call.scratch(1)?);
            let (scale, zero) = gemm::quantise(cpu, a.data()?, bytes)?;
            (a_scales[0], zeros[0]) = (scale, zero.into());
            return Ok((Rows { bytes, is_signed: false, zeros }, Ending { a_scales, ..ending }));
        }
        let bytes = match *a.shape() {
            [rows, columns] if self.is_transposed[0] => transpose(cpu, a.bytes()?, rows, columns)?,
            _ => a.bytes()?,
        };
        let mut a_scales = ending.a_scales;
        if self.alpha != 1.0 {
            let scaled = call.scratch(a_scales.len())?;
            scaled.iter_mut().zip(a_scales).for_each(|(to, scale)| *to = self.alpha * scale);
            a_scales = scaled;
        }
        let (is_signed, zeros) = (a.dtype() == DType::I8, gemm::zero_points(call, ports.a[2])?);
        Ok((Rows { bytes, is_signed, zeros }, Ending { a_scales, ..ending }))
    }
}

/// The numbers for the `len` rows or columns of one matrix.
fn of_matrix<T>(list: &[T], matrix: usize, len: usize) -> &[T] {
    if list.len() > len { &list[matrix * len..][..len] } else { list }
}

/// Checks that an input is one number, or one for each row or column of an operand, whose axis K is
/// `shared` from the end.
fn check_parameter(inputs: &Inputs, input: usize, operand: &[Dim], shared: usize) -> Result<()> {
    fn trim(sizes: &[usize]) -> &[usize] {
        &sizes[sizes.iter().take_while(|&&size| size == 1).count()..]
    }

    let (Some(found), Ok(mut all)) = (inputs.sizes(input), shape::sizes(operand)) else {
        return Ok(());
    };
    let (rank, found) = (all.len(), trim(&found));
    let fits = found.is_empty()
        || rank > 1 && {
            all[rank - shared] = 1;
            let one = &all[rank - 2..];
            found == trim(&all) || found == trim(one) || found == [one[0] * one[1]]
        };
    let line = if shared == 1 { "row" } else { "column" };
    ensure!(fits, "a scale or zero point of {found:?} is not one for each {line} of {operand:?}");
    Ok(())
}

impl Rule for IntegerProduct {
    fn output(&self, inputs: &Inputs) -> Result<Facts> {
        let ports = self.ports(inputs);
        let mut dtype = ports.output_type(inputs)?;
        if self.may_swap_scales {
            dtype = inputs.shared_type(&[ports.a[1], ports.b[1], ports.bias])?;
        }
        let [Some(a), Some(b)] = self.operands(inputs) else { return Ok((dtype, None)) };
        let shape = product_shape(&a, &b)?;
        let knows_order = [ports.a[1], ports.b[1]].iter().all(|&at| inputs.sizes(at).is_some());
        for at in if knows_order || !self.may_swap_scales { 1..3 } else { 2..3 } {
            check_parameter(inputs, ports.a[at], &a, 1)?;
            check_parameter(inputs, ports.b[at], &b, 2)?;
        }
        match (inputs.dtype(ports.bias), inputs.shape(ports.bias), b[b.len() - 1].size()) {
            (Some(DType::I32), Some(bias), _) => {
                let fits = shape::stretches(bias, &shape);
                ensure!(fits, "`C` is {bias:?}, which does not broadcast to {shape:?}");
            }
            (Some(_), _, Some(n)) => {
                inputs.check_count(ports.bias, "bias", if b.len() > 1 { n } else { 1 })?;
            }
            _ => {}
        }
        Ok((dtype, Some(shape)))
    }

    fn prepare(&mut self, node: &Node<'_>) -> Result<()> {
        self.weights = Weights::new(node, self.ports.b[0], self.is_transposed[1])?;
        Ok(())
    }

    fn compute(&self, call: &Call<'_>, dtype: DType, shape: &[usize]) -> Result<()> {
        match dtype {
            DType::I32 => self.multiply::<i32>(call, dtype, call.output(0, shape)?),
            DType::I8 | DType::U8 => {
                self.multiply(call, dtype, rule::output_bytes(call, dtype, shape)?)
            }
            _ => rule::output_floats(call, dtype, shape, &|out| self.multiply(call, dtype, out)),
        }
    }
}
