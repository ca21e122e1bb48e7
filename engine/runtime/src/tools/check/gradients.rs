//! Comparing an operator's backward operator with finite differences.

use super::bench::{Bench, Feeding, Mishap};
use super::cases::{Case, random};
use super::compare::{floats, from_floats};
use super::review::Review;
use crate::operator::Example;
use crate::tensor::{DType, Tensor};

const MOST_CASES: usize = 8;
/// Of each input.
const MOST_ELEMENTS: usize = 12;

pub(super) fn look(review: &mut Review<'_>) {
    let Bench { engine, operator, patience, .. } = review.bench;
    let (Some(name), Some(first)) = (&operator.info.backward, review.cases.first()) else { return };
    let catalog = engine.0.resources.registry.catalog();
    let Some((backward, _)) =
        catalog.get(&operator.info.domain, name, Some(operator.info.first_opset))
    else {
        return review.tell(true, first, format!("its backward operator `{name}` does not exist"));
    };
    let backward = Bench::on(engine, backward, *patience);
    let is_precise = |input: &Tensor| matches!(input.dtype(), DType::F32 | DType::F64);
    let is_small = |input: &Tensor| input.len() < 1000;
    let cases =
        review.cases.iter().filter(|it| it.tensors().any(is_precise) && it.tensors().all(is_small));
    for case in cases.take(MOST_CASES) {
        if let Some(fault) = compare(review, &backward, case) {
            return review.tell(
                true,
                &case.showing_values(),
                format!("its backward operator `{name}` {fault}"),
            );
        }
    }
}

fn compare(review: &mut Review<'_>, backward: &Bench, case: &Case) -> Option<String> {
    let outputs = review.call(case)?;
    let weights = (7..).zip(&outputs).map(|(seed, it)| random(it.dtype(), it.shape(), seed).ok());
    let weights: Vec<_> = weights.collect::<Option<_>>()?;
    let (info, Example { mut attrs, mut inputs, .. }) =
        (&backward.operator.info, case.call.clone());
    attrs.retain(|name, _| info.open_attrs || info.attrs.iter().any(|attr| attr.name == *name));
    inputs.resize(inputs.len().max(review.bench.operator.info.inputs.len()), None);
    inputs.extend(outputs.iter().chain(&weights).cloned().map(Some));
    let mut call =
        Case::new(&backward.operator, None, Example { attrs, inputs, ..Example::default() });
    call.num_outputs = info.outputs.len();
    let gradients = match backward.call(&call, Feeding::Plain) {
        Ok(gradients) => gradients,
        Err(Mishap::Refused(error)) => return Some(format!("fails: {}", error.message())),
        Err(Mishap::Fault(fault) | Mishap::Stuck(fault)) => return Some(format!("fails: {fault}")),
    };

    let loss = |outputs: &[Tensor]| {
        let pairs =
            outputs.iter().zip(&weights).filter_map(|(y, weight)| floats(y).zip(floats(weight)));
        pairs
            .flat_map(|(y, weight)| y.into_iter().zip(weight))
            .map(|(y, weight)| y * weight)
            .sum::<f64>()
    };
    let is_double = outputs.iter().all(|output| output.dtype() != DType::F32);
    for (at, (input, gradient)) in case.call.inputs.iter().zip(&gradients).enumerate() {
        let Some(input) = input.as_ref().filter(|it| matches!(it.dtype(), DType::F32 | DType::F64))
        else {
            continue;
        };
        let name = &review.bench.operator.input(at).name;
        if (gradient.dtype(), gradient.shape()) != (input.dtype(), input.shape()) {
            return Some(format!("gives {gradient} as the gradient of `{name}`, which is {input}"));
        }
        let (values, gradient) = (floats(input)?, floats(gradient)?);
        let (step, tolerance) = if is_double && input.dtype() == DType::F64 {
            (1e-6, 1e-4)
        } else {
            (1.0 / 256.0, 2e-2)
        };
        for element in (0..values.len()).step_by(values.len().div_ceil(MOST_ELEMENTS).max(1)) {
            let mut slope = |step: f64| {
                let (step, mut moved) = (step * values[element].abs().max(1.0), values.clone());
                moved[element] += step;
                let moved =
                    review.call(&case.with_input(at, &from_floats(input, &moved).ok()?)?)?;
                Some((loss(&moved) - loss(&outputs)) / step)
            };
            let Some((left, right)) = slope(-step).zip(slope(step)) else { continue };
            let (found, expected) = (gradient[element], f64::midpoint(left, right));
            // At a kink, anything between the two slopes will do.
            let allowed = tolerance * expected.abs().max(1.0) + (left - right).abs();
            if expected.is_finite() && (found.is_nan() || (found - expected).abs() > allowed) {
                return Some(format!(
                    "gives {found:.4} for element {element} of `{name}`, where finite differences \
                     give {expected:.4}"
                ));
            }
        }
    }
    None
}
