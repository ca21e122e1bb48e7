//! Finding a key in a JSON object, and keeping its value.

use serde::de::IgnoredAny;

use super::columns::alike;
use super::field::Field;
use super::json::{self, Member};
use super::lines::Lines;
use super::{Request, excerpt, value};
use crate::base::{Error, Result, ensure, list};
use crate::io::kept::{Column, Meaning};
use crate::tensor::DType;

/// The lines that decide the type of a kept key, and their most bytes.
const SAMPLE: (usize, usize) = (1000, 16 << 20);

pub(super) fn find<'a>(line: &'a str, members: &[Member], wanted: &str) -> Result<&'a str> {
    look_up(line, members, wanted, &[EXACT, alike])?
        .ok_or_else(|| Error::invalid("the object lacks it"))
}

type Same = fn(&str, &str) -> bool;
/// For a kept key, which may be missing beside one that is spelled nearly alike, as `id` is beside `_id`.
const EXACT: Same = |a, b| a == b;

/// The value of a key, or of a path such as `a.b`, by the first of `tests` that finds one.
fn look_up<'a>(
    line: &'a str,
    members: &[Member],
    wanted: &str,
    tests: &[Same],
) -> Result<Option<&'a str>> {
    let by = |same: Same, wanted: &str| {
        let is_wanted = |(key, _): &&Member| {
            json::unquote(&line[key.clone()]).is_ok_and(|key| same(&key, wanted))
        };
        let mut found = members.iter().filter(is_wanted).map(|(_, value)| &line[value.clone()]);
        let first = found.next();
        ensure!(found.next().is_none(), "the object has it twice");
        Ok(first)
    };
    for &same in tests {
        if let Some(value) = by(same, wanted)? {
            return Ok(Some(value));
        }
        for (at, _) in wanted.match_indices('.') {
            let Some(object) = by(same, &wanted[..at])? else { continue };
            let mut inner = vec![];
            if json::members(object, &mut inner).is_ok()
                && let Some(value) = look_up(object, &inner, &wanted[at + 1..], tests)?
            {
                return Ok(Some(value));
            }
        }
    }
    Ok(None)
}

/// The narrowest type that holds a value.
fn type_of(value: &str) -> DType {
    match value {
        "true" | "false" => DType::Bool,
        _ if value.parse::<i64>().is_ok() => DType::I64,
        // A longer integer is an id, which a float would round.
        _ if value.bytes().skip(1).all(|it| it.is_ascii_digit()) => DType::String,
        _ if value.parse::<f64>().is_ok() => DType::F64,
        _ => DType::String,
    }
}

/// The kept columns, from the first of the lines that are held.
pub(super) fn sample(lines: &mut Lines, request: &Request) -> Result<Vec<Column>> {
    let (keep, keeps_json) = (&request.extras.keep, request.extras.keeps_json);
    // For each: whether it has been seen, and its type unless it has only been null.
    let (mut found, mut members, mut names) = (vec![(false, None); keep.len()], vec![], vec![]);
    lines.rewind(0);
    for _ in 0..SAMPLE.0 {
        let is_known = found.iter().all(|it| it.0 && keeps_json) || lines.held() > SAMPLE.1;
        if is_known || !lines.advance_past_blanks().unwrap_or(false) {
            break;
        }
        let line = lines.line();
        if json::members(line, &mut members).is_err() {
            continue;
        } else if names.is_empty() {
            names.extend(
                members.iter().flat_map(|it| json::unquote(&line[it.0.clone()])).map(String::from),
            );
        }
        for (name, (is_seen, dtype)) in keep.iter().zip(&mut found) {
            let Ok(Some(value)) = look_up(line, &members, name, &[EXACT]) else { continue };
            *is_seen = true;
            *dtype = match (*dtype, type_of(value)) {
                _ if value == "null" => continue,
                (Some(DType::I64), DType::F64) | (Some(DType::F64), DType::I64) => Some(DType::F64),
                (Some(earlier), own) if earlier != own => Some(DType::String),
                (_, own) => Some(own),
            };
        }
    }
    let column = |(name, (is_seen, dtype)): (&String, (bool, Option<DType>))| {
        ensure!(
            is_seen,
            "`keep` (`--keep`): there is no key `{name}`; there are {}. The first {} lines must have it at least once, if only as null",
            list(&names),
            SAMPLE.0
        );
        Ok(match keeps_json {
            true => Column { meaning: Meaning::Json, ..Column::new(name, DType::String) },
            false => Column::new(name, dtype.unwrap_or(DType::None)),
        })
    };
    keep.iter().zip(found).map(column).collect()
}

/// A key that is missing is null. In a column of strings, any other value is its JSON text.
pub(super) fn keep(
    line: &str,
    members: &[Member],
    column: &Column,
    field: &mut Field,
) -> Result<()> {
    let Some(text) = look_up(line, members, &column.name, &[EXACT])?.filter(|&it| it != "null")
    else {
        return Ok(());
    };
    match (column.meaning, field.dtype()) {
        // Such as the `NaN` that Python writes.
        (Meaning::Json, _) if serde_json::from_str::<IgnoredAny>(text).is_err() => {
            field.set_text(serde_json::Value::from(text).to_string().as_bytes());
        }
        (Meaning::Plain, DType::String) if text.starts_with('"') => {
            field.set_text(json::unquote(text)?.as_bytes());
        }
        (_, DType::String) => field.set_text(text.as_bytes()),
        (_, dtype) => {
            let is_exact = || text.parse::<i64>().is_ok_and(|it| it.unsigned_abs() <= 1 << 53);
            ensure!(
                type_of(text) == dtype
                    || dtype == DType::F64 && is_exact()
                    || dtype == DType::I64 && text.ends_with(".0"),
                "{} is not {dtype}, as the first lines have it; a .jsonl output keeps any mixture",
                excerpt(text)
            );
            value::push(field, text)?;
            field.set_shape(&[]);
        }
    }
    Ok(())
}
