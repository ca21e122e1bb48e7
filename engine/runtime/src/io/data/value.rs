//! Elements from their spelling.

use super::excerpt;
use super::field::Field;
use crate::base::{Error, Result, ensure};
use crate::io::numbers::integer_range;
use crate::tensor::DType;

/// Adds a string as it is, a boolean, or a number with a decimal point.
pub(super) fn push(field: &mut Field, text: &str) -> Result<()> {
    let dtype = field.dtype();
    if dtype == DType::String {
        field.push_string(text.as_bytes());
        return Ok(());
    }
    if dtype == DType::Bool || integer_range(dtype).is_some() {
        if let Ok(value) = text.parse() {
            return field.push_integer(value);
        }
        if text.parse::<f64>().is_ok() {
            return field.push_integer(whole(text, dtype)?);
        }
    } else if let Some(value) = float(text, dtype) {
        let overflowed = value.is_infinite() && text.contains(|c: char| c.is_ascii_digit());
        ensure!(!overflowed, "{} does not fit {dtype}", excerpt(text));
        return field.push_float(value);
    }
    match boolean(text) {
        Some(flag) => field.push_integer(flag.into()),
        None => Err(refusal(text, dtype)),
    }
}

/// An `f32` is rounded once, not by way of `f64`.
fn float(text: &str, dtype: DType) -> Option<f64> {
    if dtype == DType::F32 { text.parse::<f32>().ok().map(f64::from) } else { text.parse().ok() }
}

pub(super) fn boolean(text: &str) -> Option<bool> {
    let words = [("true", true), ("false", false), ("yes", true), ("no", false)];
    words.iter().find(|(word, _)| text.eq_ignore_ascii_case(word)).map(|&(_, flag)| flag)
}

/// Whether this is one of the usual ways to say that there is no value.
pub(super) fn is_missing(text: &str) -> bool {
    ["", "-", "?", "NA", "N/A", "#N/A", "null", "None"]
        .iter()
        .any(|word| text.eq_ignore_ascii_case(word))
}

fn refusal(text: &str, dtype: DType) -> Error {
    let shown = if text.is_empty() { "it is empty".into() } else { excerpt(text) };
    Error::invalid(match dtype {
        DType::F16 | DType::BF16 | DType::F32 | DType::F64 if is_missing(text) => {
            format!("the value is missing ({shown}); fill it in, or write NaN")
        }
        _ if is_missing(text) => format!("the value is missing ({shown}); fill it in"),
        DType::Bool => format!("{shown} is not true, false, 1 or 0"),
        _ => format!("{shown} is not a number"),
    })
}

/// The integer that is spelled like a float, such as `3.0` or `1.5e3`, worked out from its digits.
fn whole(text: &str, dtype: DType) -> Result<i128> {
    /// From here on, floats are too far apart to hold every integer.
    const ROUNDED_BY_FLOATS: i128 = 1 << f64::MANTISSA_DIGITS;
    /// From here on, a spreadsheet saves only the first digits.
    const CUT_BY_SPREADSHEETS: i128 = 100_000_000_000;
    let broken = || {
        Error::invalid(format_args!("{} is not a whole number, which {dtype} needs", excerpt(text)))
    };
    let too_large = || Error::invalid(format_args!("{} does not fit {dtype}", excerpt(text)));

    let (digits, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let digits = digits.trim_start_matches(['+', '-']);
    let (before, after) = digits.split_once('.').unwrap_or((digits, ""));
    let places = before.len() as i64 + i64::from(exponent.parse::<i32>().map_err(|_| too_large())?);
    let mut value = 0_i128;
    for (place, digit) in (0..).zip(before.chars().chain(after.chars())) {
        match digit.to_digit(10) {
            Some(digit) if place < places => {
                let more = value.checked_mul(10).and_then(|value| value.checked_add(digit.into()));
                value = more.ok_or_else(too_large)?;
            }
            Some(0) => {}
            _ => return Err(broken()),
        }
    }
    let zeros = (places - (before.len() + after.len()) as i64).clamp(0, 38) as u32;
    let value = value.checked_mul(10_i128.pow(zeros)).ok_or_else(too_large)?;
    ensure!(
        value < if zeros > 0 { CUT_BY_SPREADSHEETS } else { ROUNDED_BY_FLOATS },
        "{} may have lost digits when it was saved as a float; write every digit, without a point",
        excerpt(text)
    );
    Ok(if text.starts_with('-') { -value } else { value })
}
