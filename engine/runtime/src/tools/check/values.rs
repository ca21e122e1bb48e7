//! Calls whose elements are awkward: empty and multi-byte text, zeros, NaN and indices out of range.

use super::bench::Feeding;
use super::cases::Case;
use super::compare::{elements, floats, from_floats, rebuild};
use super::review::Review;
use crate::base::{ErrorKind, Result};
use crate::tensor::{DType, Tensor};

const MOST_CASES: usize = 3;

pub(super) fn look(review: &mut Review<'_>) {
    let cases = review.cases;
    let is_new = |&(at, case): &(usize, &Case)| !cases[..at].iter().any(|it| it.is_same_node(case));
    for (_, case) in cases.iter().enumerate().filter(is_new).take(MOST_CASES) {
        for (at, input) in case.call.inputs.iter().enumerate() {
            let Some(input) = input else { continue };
            match input.dtype() {
                DType::String => try_texts(review, case, at, input),
                _ if floats(input).is_some() => try_floats(review, case, at, input),
                DType::I16 | DType::I32 | DType::I64 => try_integers(review, case, at, input),
                _ => None,
            };
        }
    }
}

fn try_texts(review: &mut Review<'_>, case: &Case, at: usize, input: &Tensor) -> Option<()> {
    let filled = |text: &[u8]| {
        case.with_input(at, &rebuild(input, input.shape(), vec![text; input.len()]).ok()?)
    };
    // Between them, these have the middle of a character at every offset from either end.
    let long = "é".repeat(1 << 10);
    for text in ["", " ", "é", "語", "🧵", &long, &format!("a{long}"), &format!("{long}a")] {
        let plain = if text.is_ascii() { "weave".into() } else { "a".repeat(text.len()) };
        let (awkward, plain) = (filled(text.as_bytes())?, filled(plain.as_bytes())?);
        let Some(fault) = mishandling(review, &awkward) else { continue };
        if mishandling(review, &plain).is_none() {
            let what =
                if text.is_ascii() { "an empty or blank string" } else { "multi-byte characters" };
            review.tell(true, &awkward, format!("it mishandles {what}: {fault}"));
        }
    }
    expect_no_panic(review, &filled(b"\xff")?).map(drop)
}

/// What goes wrong in a call whose inputs are valid text.
fn mishandling(review: &mut Review<'_>, case: &Case) -> Option<String> {
    let is_broken =
        |it: &Tensor| it.strings().is_ok_and(|mut all| all.any(|it| str::from_utf8(it).is_err()));
    let is_infinite =
        |it: &Tensor| floats(it).is_some_and(|all| all.iter().any(|it| it.is_infinite()));
    let outputs = match review.try_call(case, Feeding::Again)? {
        Ok(outputs) => outputs,
        Err(error) => return is_bug(error.kind()).then(|| error.message().into()),
    };
    type Test = fn(&Tensor) -> bool;
    let kinds: [(Test, _); 3] =
        [(is_broken, "is not UTF-8"), (has_nan, "has NaN"), (is_infinite, "has an infinity")];
    kinds.into_iter().filter(|(is_such, _)| !review.is_stated(is_such)).find_map(
        |(is_such, what)| {
            Some(format!(
                "output `{}` {what}",
                review.output_name(outputs.iter().position(is_such)?)
            ))
        },
    )
}

fn try_floats(review: &mut Review<'_>, case: &Case, at: usize, input: &Tensor) -> Option<()> {
    let filled = |value| case.with_input(at, &from_floats(input, &vec![value; input.len()]).ok()?);
    let zeros = filled(0.0)?;
    if let Some(Ok(outputs)) = expect_no_panic(review, &zeros)
        && let Some(output) = outputs.iter().position(has_nan)
        && !review.is_stated(has_nan)
        && !review.call(case)?.iter().any(has_nan)
    {
        review.tell(
            false,
            &zeros,
            format!("output `{}` has NaN for zeros", review.output_name(output)),
        );
    }
    expect_no_panic(review, &filled(f64::NAN)?).map(drop)
}

/// Only one element changes, since the input may be a shape.
fn try_integers(review: &mut Review<'_>, case: &Case, at: usize, input: &Tensor) -> Option<()> {
    for value in [0_i64, -1, 1000].map(i64::to_le_bytes) {
        let mut all = elements(input);
        *all.last_mut()? = &value[..input.dtype().size()];
        expect_no_panic(review, &case.with_input(at, &rebuild(input, input.shape(), all).ok()?)?);
    }
    Some(())
}

fn expect_no_panic(review: &mut Review<'_>, case: &Case) -> Option<Result<Vec<Tensor>>> {
    let result = review.try_call(case, Feeding::Again)?;
    if let Some(error) = result.as_ref().err().filter(|error| is_bug(error.kind())) {
        let (is_fault, message) = (error.kind() == ErrorKind::Crashed, error.message());
        let subject = if is_fault || message.starts_with("it ") { "" } else { "it " };
        review.tell(
            is_fault,
            case,
            format!("{subject}{message}; refuse such inputs with an error"),
        );
    }
    Some(result)
}

fn is_bug(kind: ErrorKind) -> bool {
    matches!(kind, ErrorKind::Panic | ErrorKind::Crashed)
}

fn has_nan(tensor: &Tensor) -> bool {
    floats(tensor).is_some_and(|all| all.iter().any(|value| value.is_nan()))
}
