//! Comparing the outputs of two calls.

use super::margins::FILLINGS;
use crate::tensor::{DType, Element, Tensor, bf16, f16};

/// How `found` differs from `expected`, if it does. Floats need only be close.
pub(super) fn difference(found: &Tensor, expected: &Tensor) -> Option<String> {
    if (found.dtype(), found.shape()) != (expected.dtype(), expected.shape()) {
        return Some(format!("is {found}, not {expected}"));
    }
    if expected.dtype().is_container() {
        let mut pairs = found.all_parts().into_iter().zip(expected.all_parts()).enumerate();
        return pairs.find_map(|(at, (found, expected))| {
            Some(format!("has a part {at} that {}", difference(&found, &expected)?))
        });
    }
    let at = match floats(found).zip(floats(expected)) {
        Some((found, wanted)) => {
            let tolerance = if expected.dtype().size() == 2 { 2e-2 } else { 1e-4 };
            let finite = wanted.iter().filter(|value| value.is_finite());
            let scale = finite.fold(1.0, |largest, value| value.abs().max(largest));
            found.iter().zip(&wanted).position(|(a, b)| {
                !(a == b || (a - b).abs() <= tolerance * scale || (a.is_nan() && b.is_nan()))
            })
        }
        None => elements(found).iter().zip(elements(expected)).position(|(a, b)| *a != b),
    }?;
    Some(format!("has {} at element {at}, not {}", show(found, at), show(expected, at)))
}

/// The positions at which the outputs of two calls still hold the two fillings.
pub(super) fn unwritten(first: &Tensor, second: &Tensor) -> Vec<usize> {
    let holds = |element: &[u8], filling| {
        !element.is_empty() && element.iter().all(|&byte| byte == filling)
    };
    let pairs = elements(first).into_iter().zip(elements(second)).enumerate();
    pairs
        .filter(|(_, (a, b))| holds(a, FILLINGS[0]) && holds(b, FILLINGS[1]))
        .map(|(at, _)| at)
        .collect()
}

/// The bytes of each element.
pub(super) fn elements(tensor: &Tensor) -> Vec<&[u8]> {
    match tensor.strings() {
        Ok(strings) => strings.collect(),
        Err(_) => tensor.bytes().unwrap_or_default().chunks(tensor.dtype().size()).collect(),
    }
}

fn floats(tensor: &Tensor) -> Option<Vec<f64>> {
    fn widen<T: Element + Into<f64>>(tensor: &Tensor) -> Option<Vec<f64>> {
        (tensor.dtype() == T::DTYPE).then_some(())?;
        Some(tensor.data::<T>().ok()?.iter().map(|&value| value.into()).collect())
    }

    [widen::<f32>, widen::<f64>, widen::<f16>, widen::<bf16>].iter().find_map(|widen| widen(tensor))
}

fn show(tensor: &Tensor, at: usize) -> String {
    let bytes = elements(tensor)[at];
    let unsigned = || bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
    match (floats(tensor), tensor.dtype()) {
        (Some(floats), _) => (floats[at] as f32).to_string(),
        (_, DType::String) => format!("{:?}", String::from_utf8_lossy(bytes)),
        (_, DType::I8 | DType::I16 | DType::I32 | DType::I64) => {
            let unused = 64 - 8 * bytes.len();
            ((unsigned() as i64) << unused >> unused).to_string()
        }
        _ => unsigned().to_string(),
    }
}
