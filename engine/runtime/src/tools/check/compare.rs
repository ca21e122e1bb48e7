//! The elements of tensors: reading, comparing, showing and replacing them.

use super::margins::FILLINGS;
use crate::base::Result;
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
        Err(_) => tensor.bytes().unwrap_or_default().chunks(tensor.dtype().size().max(1)).collect(),
    }
}

pub(super) fn floats(tensor: &Tensor) -> Option<Vec<f64>> {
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
        (_, DType::String) => show_text(bytes),
        (_, DType::I8 | DType::I16 | DType::I32 | DType::I64) => {
            let unused = 64 - 8 * bytes.len();
            ((unsigned() as i64) << unused >> unused).to_string()
        }
        _ => unsigned().to_string(),
    }
}

/// A tensor of the same type in another shape, from the first of `elements`. A container can only
/// be emptied.
pub(super) fn rebuild(like: &Tensor, shape: &[usize], mut elements: Vec<&[u8]>) -> Result<Tensor> {
    elements.truncate(shape.iter().product());
    match like.dtype() {
        DType::Sequence if shape == [0] => Tensor::sequence(vec![]),
        DType::Map if shape == [0] => {
            let (keys, values) = like.entries()?;
            Tensor::map(rebuild(&keys, shape, vec![])?, rebuild(&values, shape, vec![])?)
        }
        dtype if dtype.is_container() => Ok(like.clone()),
        DType::String => Tensor::from_strings(shape, &elements),
        dtype => Tensor::from_bytes(dtype, shape, &elements.concat()),
    }
}

/// A tensor like one that `floats` can read, with other elements.
pub(super) fn from_floats(like: &Tensor, values: &[f64]) -> Result<Tensor> {
    let (shape, values) = (like.shape(), values.iter().copied());
    match like.dtype() {
        DType::F16 => Tensor::new(shape, values.map(f16::from_f64).collect()),
        DType::BF16 => Tensor::new(shape, values.map(bf16::from_f64).collect()),
        DType::F32 => Tensor::new(shape, values.map(|value| value as f32).collect()),
        _ => Tensor::new(shape, values.collect()),
    }
}

/// The first elements, such as `[1, 2, …]`, or `all 0`.
pub(super) fn show_first(tensor: &Tensor) -> String {
    const MOST: usize = 9;
    let all = elements(tensor);
    if all.len() > 1 && all.iter().all(|element| *element == all[0]) {
        return format!("all {}", show(tensor, 0));
    }
    let shown = (0..all.len().min(MOST)).map(|at| show(tensor, at));
    format!(
        "[{}]",
        shown.chain((all.len() > MOST).then(|| "…".into())).collect::<Vec<_>>().join(", ")
    )
}

fn show_text(bytes: &[u8]) -> String {
    match str::from_utf8(bytes).map(|text| (text, text.chars().collect::<Vec<_>>())) {
        Ok((_, letters)) if letters.len() > 40 => {
            let [start, end] =
                [&letters[..4], &letters[letters.len() - 4..]].map(String::from_iter);
            format!("{:?} of {} bytes", format!("{start}…{end}"), bytes.len())
        }
        Ok((text, _)) => format!("{text:?}"),
        Err(_) => format!("\"{}\"", bytes[..bytes.len().min(40)].escape_ascii()),
    }
}
