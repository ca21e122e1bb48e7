//! Integer arithmetic. It wraps; division by zero, which PTX leaves unspecified, gives all ones.

use super::{Decoder, Lane};
use crate::ptx::kernel::Register;
use crate::ptx::types::{Kind, Type};
use crate::status::Result;

pub(super) fn decode(d: &mut Decoder<'_, '_>, name: &str) -> Result {
    let ty = d.ty(|ty| matches!(ty.kind, Kind::Signed | Kind::Unsigned) && ty.bits >= 16)?;
    let signed = ty.kind == Kind::Signed;
    if matches!(name, "addc" | "subc" | "madc") || d.modifiers.contains(&"cc") {
        return with_carry(d, name, ty);
    }
    match name {
        "add" => d.compute([ty; 2], |[a, b]| a.wrapping_add(b)),
        "sub" => d.compute([ty; 2], |[a, b]| a.wrapping_sub(b)),
        "mul" => match d.required(&["lo", "hi", "wide"])? {
            "lo" => d.compute([ty; 2], |[a, b]| a.wrapping_mul(b)),
            "hi" => d.compute([ty; 2], move |[a, b]| high(ty, a, b)),
            _ if ty.bits < 64 => d.compute([ty; 2], move |[a, b]| wide(ty, a, b)),
            _ => Err(d.unknown()),
        },
        "mad" => match d.required(&["lo", "hi", "wide"])? {
            "lo" => d.compute([ty; 3], |[a, b, c]| a.wrapping_mul(b).wrapping_add(c)),
            "hi" => d.compute([ty; 3], move |[a, b, c]| high(ty, a, b).wrapping_add(c)),
            _ if ty.bits < 64 => {
                d.compute([ty; 3], move |[a, b, c]| wide(ty, a, b).wrapping_add(c))
            }
            _ => Err(d.unknown()),
        },
        "dp4a" if d.builder.target() < 61 => Err(d.malformed("it needs the target sm_61")),
        "dp4a" if ty.bits == 32 => {
            let other = d.ty(|other| other.bits == 32 && other.kind != Kind::Float)?;
            let byte = |ty, word: u64, at| Type { bits: 8, ..ty }.extend(word >> (8 * at));
            d.compute([ty, other, ty], move |[a, b, c]| {
                (0..4)
                    .map(|at| byte(ty, a, at).wrapping_mul(byte(other, b, at)))
                    .fold(c, u64::wrapping_add)
            })
        }
        "mul24" if ty.bits == 32 && d.flag("lo") => {
            d.compute([ty; 2], move |[a, b]| wide(Type { bits: 24, ..ty }, a, b))
        }
        "div" | "rem" => {
            let remainder = name == "rem";
            d.compute([ty; 2], move |[a, b]| match (ty.extend(a), ty.extend(b)) {
                (_, 0) => u64::MAX,
                (a, b) if signed && remainder => (a as i64).wrapping_rem(b as i64) as u64,
                (a, b) if signed => (a as i64).wrapping_div(b as i64) as u64,
                (a, b) if remainder => a % b,
                (a, b) => a / b,
            })
        }
        "min" => d.compute([ty; 2], move |[a, b]| ty.number(a).min(ty.number(b)) as u64),
        "max" => d.compute([ty; 2], move |[a, b]| ty.number(a).max(ty.number(b)) as u64),
        "abs" if signed => d.compute([ty], move |[a]| ty.number(a).unsigned_abs() as u64),
        "neg" if signed => d.compute([ty], |[a]| a.wrapping_neg()),
        _ => Err(d.unknown()),
    }
}

fn wide(ty: Type, a: u64, b: u64) -> u64 {
    ty.extend(a).wrapping_mul(ty.extend(b))
}

fn high(ty: Type, a: u64, b: u64) -> u64 {
    (ty.number(a).wrapping_mul(ty.number(b)) >> ty.bits) as u64
}

/// `add`, `sub` and `mad` that read the carry flag (`addc`), write it (`.cc`), or both.
fn with_carry(d: &mut Decoder<'_, '_>, name: &str, ty: Type) -> Result {
    let (to, [a, b]) = match name {
        "add" | "addc" | "sub" | "subc" => d.registers([ty; 2])?,
        "mad" | "madc" => {
            let (to, [a, b, c]) = d.registers([ty; 3])?;
            let product = match d.required(&["lo", "hi"])? {
                "lo" => temporary(d, [a, b], |[a, b]| a.wrapping_mul(b)),
                _ => temporary(d, [a, b], move |[a, b]| high(ty, a, b)),
            };
            (to, [product, c])
        }
        _ => return Err(d.unknown()),
    };
    let carry_in = if name.ends_with('c') { d.builder.carry } else { d.constant(0) };
    let sign = if name.starts_with("sub") { -1 } else { 1 };
    let exact = move |[a, b, carry]: [u64; 3]| {
        i128::from(ty.truncate(a)) + sign * (i128::from(ty.truncate(b)) + i128::from(carry & 1))
    };
    let carry_out = temporary(d, [a, b, carry_in], move |from| (exact(from) >> ty.bits) as u64);
    d.assign(to, [a, b, carry_in], move |from| exact(from) as u64);
    if d.flag("cc") {
        d.assign(d.builder.carry, [carry_out], |[carry]| carry);
    }
    Ok(())
}

fn temporary<const N: usize>(
    d: &mut Decoder<'_, '_>,
    from: [Register; N],
    lane: impl Lane<N>,
) -> Register {
    let to = d.builder.temporary();
    d.assign(to, from, lane);
    to
}
