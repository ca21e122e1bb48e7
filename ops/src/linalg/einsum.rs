//! `Einsum`. It takes the operands in from left to right, each by a batch of matrix products.

use opweave_plugin::{Attr, Call, Example, Kernel, Node, Operator, Port, Result};

use super::equation::{Equation, Label, Labelled, Labels};
use super::product::{Factor, Product, with_factor};
use crate::movement::rearranged;
use crate::support::cpu::Cpu;
use crate::support::number::NUMBERS;
use crate::support::shape::{self, Dims, PerAxis};
use crate::support::walk::{Axis, Walk};
use crate::support::{infer_shared_type, known_shape, onnx, shared_type, wide};

pub(super) fn operator() -> Operator {
    let doc = "Sums products of elements, as NumPy's `einsum` does. Integers wrap.";
    let equation = "A letter for each axis of each input and of the output, as in `bij,bjk->bik`.";
    let example =
        Example::new().attr("equation", "ij,jk->ki").input([[1, 2]]).input([[3, 4], [5, 6]]);
    onnx("Einsum", doc)
        .costly()
        .opsets(12..)
        .input(Port::new("Inputs").doc("Tensors of one type.").types(NUMBERS).variadic())
        .output(Port::new("Output").doc("The sums.").types(NUMBERS))
        .attr(Attr::new::<String>("equation").doc(equation))
        .example(example.output([[13], [16]]))
        .infer(infer)
        .cpu(Einsum::new)
}

fn infer(node: &Node<'_>) -> Result<()> {
    let Einsum(equation) = Einsum::new(node)?;
    let shapes: Option<Vec<_>> = (0..node.num_inputs()).map(|i| known_shape(node, i)).collect();
    let labelled = shapes.map(|shapes| equation.label(&shapes)).transpose()?;
    let shape = labelled.map(|labelled| labelled.shape(&labelled.output));
    node.infer_output(0, infer_shared_type(node)?, shape.as_deref())
}

struct Einsum(Equation);

impl Einsum {
    fn new(node: &Node<'_>) -> Result<Self> {
        Equation::parse(&node.attr::<String>("equation")?, node.num_inputs()).map(Self)
    }
}

impl Kernel for Einsum {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let shapes = (0..call.num_inputs()).map(|index| call.shape(index).map(shape::dims));
        let shapes = shapes.collect::<Result<Vec<Dims>>>()?;
        let labelled = self.0.label(&shapes.iter().map(|shape| &shape[..]).collect::<Vec<_>>())?;
        let shape = shape::sizes(&labelled.shape(&labelled.output))?;
        let sums = Sums { call, labelled: &labelled };
        with_factor!(shared_type(call)?, T => wide::output::<T>(call, &shape, |out| sums.fill(out)))
    }
}

/// Elements, and how far a step along each label leads. No label comes twice or has size 1.
struct Operand<'a, T> {
    data: &'a [T],
    steps: PerAxis<(Label, usize)>,
}

impl<'a, T> Operand<'a, T> {
    fn new(data: &'a [T], labels: &[Label], shape: &[usize]) -> Self {
        let mut steps = PerAxis::<(Label, usize)>::new();
        for ((&label, step), &size) in labels.iter().zip(shape::strides(shape)).zip(shape) {
            match steps.iter_mut().find(|(known, _)| *known == label) {
                Some((_, diagonal)) => *diagonal += step,
                None if size == 1 => {}
                None => steps.push((label, step)),
            }
        }
        Self { data, steps }
    }

    fn step(&self, label: Label) -> Option<usize> {
        self.steps.iter().find(|(known, _)| *known == label).map(|&(_, step)| step)
    }

    /// The labels that pass a test, and those that do not.
    fn partition(&self, test: impl Fn(Label) -> bool) -> (Labels, Labels) {
        self.steps.iter().map(|&(label, _)| label).partition(|&label| test(label))
    }
}

/// One run, whose output is not empty.
struct Sums<'a> {
    call: &'a Call<'a>,
    labelled: &'a Labelled,
}

impl<'a> Sums<'a> {
    fn fill<T: Factor>(&self, out: &mut [T]) -> Result<()> {
        let Labelled { inputs, output, sizes } = self.labelled;
        if sizes.iter().any(|size| size.size() == Some(0)) {
            out.fill(T::default());
            return Ok(());
        }
        // The last input that has each label, or past the last for those of the output.
        let mut last_use = [0; 128];
        for (index, labels) in inputs.iter().chain([output]).enumerate() {
            labels.iter().for_each(|&label| last_use[label as usize] = index);
        }
        let input = |index| -> Result<_> {
            Ok(Operand::new(
                wide::input(self.call, index)?,
                &inputs[index],
                self.call.shape(index)?,
            ))
        };
        let mut total = input(0)?;
        for index in 1..inputs.len() {
            total =
                self.multiply(total, input(index)?, &|label| last_use[label as usize] > index)?;
        }
        let total = self.sum_away(total, &|label| output.contains(&label))?;
        out.copy_from_slice(self.arrange(&total, output)?);
        Ok(())
    }

    fn sizes(&self, labels: &[Label]) -> Result<shape::Sizes> {
        shape::sizes(&self.labelled.shape(labels))
    }

    fn len(&self, labels: &[Label]) -> Result<usize> {
        Ok(self.sizes(labels)?.iter().product())
    }

    /// The elements in row-major order of `labels`, which has all of the operand's.
    fn arrange<T: Factor>(&self, operand: &Operand<'a, T>, labels: &[Label]) -> Result<&'a [T]> {
        let axis = |(&label, size)| Axis { size, steps: [operand.step(label).unwrap_or(0)] };
        let walk = Walk::new(labels.iter().zip(self.sizes(labels)?).map(axis));
        rearranged(Cpu::of(self.call), operand.data, walk)
    }

    /// Sums over the labels that are not needed.
    fn sum_away<T: Factor>(
        &self,
        operand: Operand<'a, T>,
        is_needed: &dyn Fn(Label) -> bool,
    ) -> Result<Operand<'a, T>> {
        let (kept, summed) = operand.partition(is_needed);
        if summed.is_empty() {
            return Ok(operand);
        }
        let ones = self.call.scratch(self.len(&summed)?)?;
        ones.fill(T::from_f64(1.0));
        let ones = Operand::new(ones, &summed, &self.sizes(&summed)?);
        self.contract(&operand, &ones, [&[], &kept, &summed, &[]])
    }

    fn multiply<T: Factor>(
        &self,
        a: Operand<'a, T>,
        b: Operand<'a, T>,
        is_needed: &dyn Fn(Label) -> bool,
    ) -> Result<Operand<'a, T>> {
        let a = self.sum_away(a, &|label| is_needed(label) || b.step(label).is_some())?;
        let b = self.sum_away(b, &|label| is_needed(label) || a.step(label).is_some())?;
        let (shared, rows) = a.partition(|label| b.step(label).is_some());
        let (_, columns) = b.partition(|label| a.step(label).is_some());
        let (batch, inner): (Labels, Labels) =
            shared.into_iter().partition(|&label| is_needed(label));
        self.contract(&a, &b, [&batch, &rows, &inner, &columns])
    }

    fn contract<T: Factor>(
        &self,
        a: &Operand<'a, T>,
        b: &Operand<'a, T>,
        groups @ [batch, rows, inner, columns]: [&[Label]; 4],
    ) -> Result<Operand<'a, T>> {
        let labels = [batch, rows, columns].concat();
        let out = self.call.scratch(self.len(&labels)?)?;
        let [count, m, k, n] = groups.map(|labels| self.len(labels));
        let (count, k) = (count?, k?);
        let (product, _) = Product::new(&[count, m?, k], &[count, k, n?])?;
        let a = self.arrange(a, &[batch, rows, inner].concat())?;
        let b = self.arrange(b, &[batch, inner, columns].concat())?;
        T::multiply(Cpu::of(self.call), &product, a, b, out)?;
        Ok(Operand::new(out, &labels, &self.sizes(&labels)?))
    }
}
